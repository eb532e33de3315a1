// Joins the parts of the page.

const graph = byId("canvas") && new Graph(step);
const table = byId("node-table") && new NodeTable(showNode);

// Makes a change that Back undoes. A notebook's frame must not touch the notebook's history.
function step(change, address = location.href) {
  if (window !== top) return change();
  history.replaceState(graph?.place, "");
  // The entry comes first, so that the one left keeps its place on the page.
  history.pushState(null, "", address);
  change();
  history.replaceState(graph?.place, "");
}

function revealAddressed() {
  const addressed = byId(location.hash.slice(1));
  if (addressed) reveal(addressed);
}

window.addEventListener("popstate", (event) => {
  if (event.state) graph.returnTo(event.state);
  else revealAddressed();
});
revealAddressed();

function showNode(node) {
  if (!graph || !node.run.views.length) return table?.find(node.name, node.run.number);
  step(() => {
    graph.choose(node);
    reveal(byId("graph"));
  }, "#graph");
}

function showNodeOfFinding(chip) {
  const run = runs[chip.closest(".card").dataset.runNumber];
  const node = run.nodes.find((each) => each.name === chip.textContent);
  if (node) showNode(node);
}

async function copy(trigger) {
  const text = trigger.previousElementSibling;
  try {
    await navigator.clipboard.writeText(text.textContent);
    trigger.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(text);
    trigger.textContent = "Selected";
  }
  setTimeout(() => (trigger.textContent = "Copy"), 1500);
}

document.addEventListener("click", (event) => {
  const target = event.target.closest("a, button");
  if (target?.matches("a[href^='#']")) {
    // In a notebook's frame, following the link would load the notebook into the frame.
    event.preventDefault();
    const address = target.getAttribute("href");
    step(() => reveal(byId(address.slice(1))), address);
  } else if (target?.matches("[data-node]")) {
    showNodeOfFinding(target);
  } else if (target?.matches("[data-run]")) {
    table.find(target.closest("tr").cells[0].textContent, target.dataset.run, { isOp: true });
  } else if (target?.matches("[data-copy]")) {
    copy(target);
  }
});

// A notebook's frame has no storage, and there the choice lasts as long as the page.
function withStorage(use) {
  try {
    use(localStorage);
  } catch {}
}

const rootStyle = document.documentElement.style;
withStorage((storage) => (rootStyle.colorScheme = storage.getItem("opcheck-theme") ?? ""));

byId("theme").onclick = () => {
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  rootStyle.colorScheme = (rootStyle.colorScheme || preferred) === "dark" ? "light" : "dark";
  withStorage((storage) => storage.setItem("opcheck-theme", rootStyle.colorScheme));
};
