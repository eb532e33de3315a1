// The graph: draws the views that Graphviz laid out, and shows the chosen node's result.

const CHARACTER_WIDTH = 6.7;
const SIGNS = { fail: "✕", suspect: "?", warning: "!", known: "≈", bypass: "–", pass: "✓" };
const isTrouble = (mark) => ["fail", "suspect", "warning"].includes(mark);
const newsFirst = (a, b) => (a.change === "unchanged") - (b.change === "unchanged") || urgency(a) - urgency(b);

// The end of a name says more than its start.
function clipped(text, width) {
  const room = Math.max(2, Math.floor(width / CHARACTER_WIDTH));
  return text.length > room ? `…${text.slice(1 - room)}` : text;
}

class Graph {
  #boxes = new Map();
  #stops = [];

  // onOpen takes each step into or out of a module, so that Back can undo it.
  constructor(onOpen) {
    this.onOpen = onOpen;
    this.viewport = new Viewport(byId("canvas"), byId("scene"));
    const drawable = runs.filter((run) => run.views.length);
    const chooser = byId("graph-run");
    chooser.append(...drawable.map((run) => new Option(run.name, run.number)));
    chooser.hidden = drawable.length < 2;
    chooser.onchange = () => this.#start(runs[chooser.value]);
    byId("zoom-in").onclick = () => this.viewport.zoom(1.25);
    byId("zoom-out").onclick = () => this.viewport.zoom(0.8);
    byId("zoom-fit").onclick = () => this.viewport.fit();
    byId("next-trouble").onclick = () => {
      const troubled = this.#troubled(this.run);
      this.#chooseNext(troubled);
    };
    byId("find-box").addEventListener("keydown", (event) => {
      if (event.key === "Enter") this.#find(event.target.value);
    });
    byId("find-box").oninput = () => (byId("not-found").textContent = "");
    byId("canvas").addEventListener("keydown", (event) => this.#key(event));
    const [worst] = drawable.flatMap((run) => this.#troubled(run)).sort(newsFirst);
    this.#start(worst?.run ?? drawable[0]);
  }

  get place() {
    return [this.run.number, this.run.views.indexOf(this.view)];
  }

  returnTo([run, view]) {
    if (runs[run].views[view] !== this.view) this.#draw(runs[run], runs[run].views[view]);
  }

  choose(node, { zoom = true } = {}) {
    const hadFocus = byId("graph").contains(document.activeElement);
    if (node.view && !this.#boxes.has(node)) this.#draw(node.run, node.view);
    this.chosen = node;
    for (const [each, box] of this.#boxes) box.element.setAttribute("aria-pressed", each === node);
    byId("inspector").replaceChildren(nodeDetails(node, (other) => this.choose(other)));
    const box = this.#boxes.get(node);
    if (box && zoom) this.viewport.makeReadable(box.rectangle);
    if (hadFocus && document.activeElement === document.body) {
      (box?.element ?? byId("canvas")).focus({ preventScroll: true });
    }
  }

  #troubled(run) {
    return run.nodes.filter((node) => isTrouble(node.shownMark)).sort(newsFirst);
  }

  #chooseNext(nodes) {
    if (nodes.length) this.choose(nodes[(nodes.indexOf(this.chosen) + 1) % nodes.length]);
  }

  #find(text) {
    const has = (node) => [node.name, node.op, node.module].join(" ").toLowerCase().includes(text.toLowerCase());
    const named = this.run.nodes.filter((node) => node.name === text);
    const found = named.length ? named : this.run.nodes.filter((node) => node.view && has(node));
    byId("not-found").textContent = found.length ? "" : noHit(text);
    this.#chooseNext(found);
  }

  // The graph is one stop for Tab. Inside it, the arrow keys go to the nearest box that way.
  #key(event) {
    const direction = DIRECTIONS[event.key];
    if (event.key === "Escape" && this.view.parent !== null) return this.#close();
    if (!direction || event.shiftKey || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    const here = this.#stops.find((stop) => stop.element === document.activeElement);
    if (!here) return this.#focus(this.#boxes.get(this.chosen) ?? this.#stops[0]);
    const middle = ({ rectangle: [x, y, width, height] }) => [x + width / 2, y + height / 2];
    const distance = (stop) => {
      const [right, down] = middle(stop).map((value, axis) => value - middle(here)[axis]);
      const along = right * direction[0] + down * direction[1];
      return along > 1 ? along + 2 * Math.abs(right * direction[1] + down * direction[0]) : Infinity;
    };
    this.#focus(this.#stops.reduce((best, stop) => (distance(stop) < distance(best) ? stop : best), here));
  }

  #focus(stop) {
    if (!stop) return;
    stop.element.focus({ preventScroll: true });
    this.viewport.makeReadable(stop.rectangle);
  }

  #close() {
    const number = this.place[1];
    this.#open(this.run.views[this.view.parent]);
    this.#focus(this.#stops.find((stop) => stop.view === number));
  }

  #start(run) {
    this.#draw(run, run.views[0]);
    const [first] = this.#troubled(run);
    if (first) return this.choose(first);
    byId("inspector").replaceChildren(html("p", { class: "muted" }, "Choose a node to see its result."));
  }

  #open(view) {
    this.onOpen(() => this.#draw(this.run, view));
    byId("canvas").focus({ preventScroll: true });
  }

  #draw(run, view) {
    const layout = data.layouts[view.layout];
    this.run = run;
    this.view = view;
    this.#boxes.clear();
    this.#stops = [];
    byId("graph-run").value = run.number;
    byId("next-trouble").hidden = !this.#troubled(run).length;
    byId("scene").replaceChildren(
      ...view.frames.map((title, index) => this.#frame(title, layout.frames[index])),
      ...layout.arrows.map(([x, y, ...rest]) => svg("path", { class: "arrow", d: `M${x} ${y}C${rest}` })),
      ...view.boxes.map((box, index) => this.#box(box, layout.boxes[index])),
    );
    const trail = [];
    for (let step = view; step; step = run.views[step.parent]) {
      const current = step === view ? { "aria-current": "location" } : {};
      trail.unshift(button(step.title || "Whole graph", () => this.#open(step), current));
    }
    byId("trail").replaceChildren(...trail);
    const marks = view.boxes.map((box) => !box.pointer && (box.mark ?? run.nodes[box.node].shownMark));
    const top = [0, 0, layout.size[0], 0];
    const highest = layout.boxes.reduce((a, b) => (b[1] < a[1] ? b : a), layout.boxes[0] ?? top);
    this.viewport.open(layout.size, layout.boxes[marks.findIndex(isTrouble)] ?? highest);
  }

  #frame(title, [x, y, width, height]) {
    return svg(
      "g",
      { class: "frame" },
      svg("rect", { x, y, width, height, rx: 10 }),
      svg("text", { x: x + 10, y: y + 16 }, clipped(title, width - 20)),
    );
  }

  #box(box, rectangle) {
    const [x, y, width, height] = rectangle;
    const node = this.run.nodes[box.node];
    const mark = box.pointer ? "" : (box.mark ?? node.shownMark);
    const title = box.pointer ?? box.title ?? node.name;
    const activate = () => (node ? this.choose(node, { zoom: Boolean(box.pointer) }) : this.#open(this.run.views[box.view]));
    const element = svg("g", {
      class: `box ${box.pointer ? "pointer" : node ? "node" : "fold"} ${mark}`,
      transform: `translate(${x} ${y})`,
      tabindex: -1,
      role: "button",
      "aria-label": [title, box.summary ?? mark].filter(Boolean).join(": "),
      click: activate,
      keydown: (event) => {
        if (event.key !== "Enter" && event.key !== " ") return;
        event.preventDefault();
        activate();
      },
    });
    this.#stops.push({ element, rectangle, view: box.view });
    element.append(svg("title", {}, title));
    if (!node) element.append(svg("rect", { x: 4, y: 4, width, height, rx: 7 }));
    element.append(svg("rect", { width, height, rx: box.pointer ? 10 : 7 }));
    if (box.pointer) {
      const text = title.length > 23 ? `${title.slice(0, 22)}…` : title;
      element.append(svg("text", { x: width / 2, y: 14 }, text));
      return element;
    }
    const word = node && mark !== "pass" ? mark.toUpperCase() : "";
    const room = width - 42 - word.length * 7;
    element.append(
      svg("text", { class: "title", x: 10, y: 19 }, clipped(box.label ?? title, room)),
      svg("text", { class: "mark", x: width - 9, y: 19 }, `${word} ${SIGNS[mark] ?? ""}`),
      svg("text", { x: 10, y: 36 }, clipped(box.summary ?? this.#subtitle(node), width - 14)),
    );
    if (node) this.#boxes.set(node, { element, rectangle });
    return element;
  }

  #subtitle(node) {
    if (node.kind.startsWith("call")) return node.op;
    if (node.kind === "output") return `returns ${node.sources.map((each) => each.name).join(", ")}`;
    return `${node.kind} ${node.values.split(" stride")[0]}`;
  }
}
