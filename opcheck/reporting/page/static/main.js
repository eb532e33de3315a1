// Joins the parts of the page.

const graph = byId("canvas") && new Graph();
const table = byId("node-table") && new NodeTable(showNode);

function showNode(node) {
  if (!graph || !node.run.views.length) return table?.find(node.name, node.run.number);
  graph.choose(node);
  reveal(byId("graph"));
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
    reveal(byId(target.getAttribute("href").slice(1)));
  } else if (target?.matches("[data-node]")) {
    showNodeOfFinding(target);
  } else if (target?.matches("[data-run]")) {
    table.find(target.closest("tr").cells[0].textContent, target.dataset.run, { isOp: true });
  } else if (target?.matches("[data-copy]")) {
    copy(target);
  }
});

byId("theme").onclick = () => {
  const style = document.documentElement.style;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  style.colorScheme = (style.colorScheme || preferred) === "dark" ? "light" : "dark";
};
