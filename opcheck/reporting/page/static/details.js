// The report's nodes, and what there is to say about one of them.

const data = JSON.parse(byId("data").textContent);

const runs = data.runs.map(({ name, isMismatch, nodes, views }, number) => {
  const run = { name, number, isMismatch, views: data.layouts.length ? views : [] };
  run.nodes = nodes.map((packed) => {
    const node = { run, users: [] };
    data.fields.forEach((field, index) => (node[field] = data.texts[packed[index] ?? 0]));
    node.shownMark = node.suspect ? "suspect" : node.mark;
    return node;
  });
  for (const node of run.nodes) {
    node.sources = node.inputs ? node.inputs.split(" ").map((index) => run.nodes[index]) : [];
    for (const source of node.sources) source.users.push(node);
  }
  for (const view of run.views) {
    for (const box of view.boxes) {
      if ("node" in box && !box.pointer) run.nodes[box.node].view ??= view;
    }
  }
  return run;
});

// The gravest sorts first, and what is new since the baseline before what is not.
const urgency = (node) => 2 * data.marks.indexOf(node.shownMark) + (node.change === "unchanged");

const MOST_NEIGHBOURS = 12;

function nodeDetails(node, choose) {
  const code = (text) => text && html("code", {}, text);
  const link = (anchor, text) => anchor && html("a", { href: `#${anchor}` }, text);
  const neighbours = (nodes) => {
    const hidden = nodes.length - MOST_NEIGHBOURS;
    const chips = nodes.slice(0, MOST_NEIGHBOURS).map((each) => button(each.name, () => choose(each)));
    return chips.length && html("span", { class: "chips" }, chips, hidden > 0 && `and ${hidden} more`);
  };
  const facts = [
    ["Op", code(node.op)],
    [node.mark === "bypass" ? "Reason" : "Stage", node.mark !== "pass" && node.why],
    ["Known", node.known],
    ["Mended", node.mended],
    ["Ran on", node.ranOn],
    ["Kind", node.kind !== "call_function" && node.kind],
    ["Module", code(node.module)],
    ["Line", node.place && [code(node.place), node.code && html("pre", {}, node.code)]],
    ["Arguments", code(node.arguments)],
    ["Result", code(node.values)],
    ["In ONNX", code(node.onnxOps)],
    ["ONNX nodes", code(node.onnxNodes)],
    ["Probes", node.comparedOn],
    ["Reads", neighbours(node.sources)],
    ["Read by", neighbours(node.users)],
  ].filter(([, value]) => value);
  const sentences = node.message.split("\n").filter(Boolean);
  const suspicion = node.run.isMismatch ? "values part" : "failure points";
  return html(
    "div",
    { class: "node-details" },
    html("h3", {}, node.shownMark && badge(node.shownMark), " ", node.name),
    sentences.map((sentence) => html("p", {}, sentence)),
    node.finding && html("p", {}, link(node.finding, "Open the finding")),
    node.suspect && html("p", {}, `The whole model's ${suspicion} here. `, link(node.suspect, "Open the finding")),
    html("dl", {}, facts.flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)])),
  );
}
