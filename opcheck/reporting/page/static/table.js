// The table of nodes: search, filter and sort. Only a page of its rows is in the document.

const PAGE_LENGTH = 50;
const COLLATOR = new Intl.Collator("en", { numeric: true });
const COLUMNS = [
  { title: "Verdict", text: (node) => node.mark, key: (node) => `${urgency(node)}` },
  { title: "Node", text: (node) => node.name },
  { title: "Op", text: (node) => node.op },
  { title: "Why", text: (node) => node.why },
  { title: "Change", text: (node) => node.change },
  { title: "Module", text: (node) => node.module },
  { title: "Line", text: (node) => node.place.split("/").pop() },
  { title: "Run", text: (node) => (runs.length > 1 ? node.run.name : "") },
];

const brief = (text) => html("span", { title: text }, clipped(text, 36 * CHARACTER_WIDTH));

const hasMark = (node, mark) => node.mark === mark || node.shownMark === mark;

class NodeTable {
  #verdicts = new Set();
  #exactOp = "";
  #limit = PAGE_LENGTH;

  constructor(showInGraph) {
    this.showInGraph = showInGraph;
    this.nodes = runs.flatMap((run) => run.nodes.filter((node) => node.mark));
    this.columns = COLUMNS.filter((column) => this.nodes.some(column.text));
    for (const node of this.nodes) {
      const texts = [node.place, node.code, node.shownMark, ...COLUMNS.map((each) => each.text(node))];
      node.searchable = texts.join("\n").toLowerCase();
    }
    this.headers = this.columns.map((column) =>
      html("th", { scope: "col" }, button(column.title, () => this.#sortBy(column))),
    );
    document.querySelector("#node-table thead tr").append(...this.headers);
    byId("verdicts").append(...data.marks.flatMap((mark) => this.#verdictButton(mark)));
    byId("table-run").append(...runs.map((run) => new Option(run.name, run.number)));
    byId("table-run").hidden = runs.length < 2;
    byId("table-run").onchange = () => this.#filter();
    byId("search").oninput = () => {
      this.#exactOp = "";
      this.#filter();
    };
    byId("more").onclick = () => {
      this.#limit *= 4;
      this.#show();
    };
    this.#sortBy(this.columns[0]);
  }

  find(text, runNumber, { isOp = false } = {}) {
    this.#exactOp = isOp ? text : "";
    this.#verdicts.clear();
    for (const each of byId("verdicts").children) each.setAttribute("aria-pressed", false);
    byId("search").value = text;
    byId("table-run").value = runNumber;
    this.#filter();
    reveal(byId("nodes"));
  }

  #verdictButton(mark) {
    const toggle = (event) => {
      if (!this.#verdicts.delete(mark)) this.#verdicts.add(mark);
      event.currentTarget.setAttribute("aria-pressed", this.#verdicts.has(mark));
      this.#filter();
    };
    const occurs = this.nodes.some((node) => hasMark(node, mark));
    return occurs ? [button(mark, toggle, { class: mark, "aria-pressed": false })] : [];
  }

  #sortBy(column) {
    const header = this.headers[this.columns.indexOf(column)];
    const direction = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const each of this.headers) each.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    const key = column.key ?? column.text;
    this.sorted = [...this.nodes].sort((a, b) => direction * COLLATOR.compare(key(a), key(b)));
    this.#filter();
  }

  #filter() {
    const words = byId("search").value.toLowerCase().split(/\s+/);
    const run = runs[byId("table-run").value];
    const found = this.sorted.filter(
      (node) =>
        (!run || node.run === run) &&
        (!this.#exactOp || node.op === this.#exactOp) &&
        words.every((word) => node.searchable.includes(word)),
    );
    for (const each of byId("verdicts").children) {
      const count = found.filter((node) => hasMark(node, each.className)).length;
      each.textContent = `${each.className} ${count.toLocaleString("en")}`;
    }
    const marks = [...this.#verdicts];
    this.matching = found.filter((node) => !marks.length || marks.some((mark) => hasMark(node, mark)));
    this.#limit = PAGE_LENGTH;
    this.#show();
  }

  #show() {
    const shown = this.matching.slice(0, this.#limit);
    document.querySelector("#node-table tbody").replaceChildren(...shown.map((node) => this.#row(node)));
    const [count, all] = [shown.length, this.matching.length].map((n) => n.toLocaleString("en"));
    byId("shown").textContent = shown.length ? `Showing ${count} of ${all}.` : noHit(byId("search").value);
    byId("more").hidden = shown.length === this.matching.length;
  }

  #row(node) {
    let details = null;
    const toggle = () => {
      details?.remove();
      details = details ? null : this.#detailsRow(node);
      if (details) row.after(details);
      name.setAttribute("aria-expanded", Boolean(details));
    };
    const name = button(node.name, toggle, { class: "link", "aria-expanded": false });
    const verdict = [badge(node.mark), node.suspect && badge("suspect")];
    const cells = [verdict, name, ...this.columns.slice(2).map((column) => brief(column.text(node)))];
    const row = html("tr", {}, this.columns.map(({ title }, at) => html("td", { class: `of-${title}`, "data-title": title }, cells[at])));
    return row;
  }

  #detailsRow(node) {
    const toGraph = node.view && button("Show in the graph", () => this.showInGraph(node));
    const cell = html("td", { colspan: this.columns.length }, nodeDetails(node, this.showInGraph), toGraph);
    return html("tr", { class: "expanded" }, cell);
  }
}
