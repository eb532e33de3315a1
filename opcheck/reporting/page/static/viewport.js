// Pan and zoom, by mouse, touch and keyboard.

const MARGIN = 16;
const DRAG_DISTANCE = 4;
const KEY_STEP = 60;
const READABLE_SCALE = 0.75;
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

class Viewport {
  x = 0;
  y = 0;
  scale = 1;
  size = [1, 1];
  #pointers = new Map();
  #dragged = 0;

  constructor(canvas, scene) {
    this.canvas = canvas;
    this.scene = scene;
    canvas.addEventListener("pointerdown", (event) => {
      if (event.isPrimary) this.#pointers.clear();
      this.#pointers.set(event.pointerId, this.#position(event));
      this.#dragged = 0;
    });
    canvas.addEventListener("pointermove", (event) => this.#drag(event));
    for (const name of ["pointerup", "pointercancel"]) {
      window.addEventListener(name, (event) => this.#pointers.delete(event.pointerId));
    }
    canvas.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    canvas.addEventListener("keydown", (event) => this.#key(event));
  }

  get #room() {
    return [this.canvas.clientWidth, this.canvas.clientHeight];
  }

  get #fittingScale() {
    return Math.min(1, ...this.#room.map((room, axis) => (room - 2 * MARGIN) / this.size[axis]));
  }

  fit() {
    this.scale = this.#fittingScale;
    this.centre([0, 0, ...this.size]);
  }

  // All of a view if it can be read that way, else its first box at a size that can be.
  open(size, first) {
    this.size = size;
    if (this.#fittingScale > READABLE_SCALE) return this.fit();
    this.scale = Math.max(0.85, Math.min(1, (this.#room[0] - 2 * MARGIN) / size[0]));
    this.centre(first);
  }

  centre([left, top, width, height]) {
    [this.x, this.y] = [left + width / 2, top + height / 2].map((middle, axis) => {
      const room = this.#room[axis];
      const spare = room - this.size[axis] * this.scale;
      if (spare >= 0) return spare / 2;
      return Math.min(MARGIN, Math.max(spare - MARGIN, room / 2 - middle * this.scale));
    });
    this.move(0, 0);
  }

  bringIntoView(rectangle) {
    const [left, top, width, height] = rectangle.map((value) => value * this.scale);
    const [x, y] = [left + this.x, top + this.y];
    const [wide, high] = this.#room;
    if (x < 0 || y < 0 || x + width > wide || y + height > high) this.centre(rectangle);
  }

  makeReadable(rectangle) {
    if (this.scale >= READABLE_SCALE) return this.bringIntoView(rectangle);
    this.scale = 1;
    this.centre(rectangle);
  }

  // Some of the graph always covers the middle of the canvas.
  move(right, down) {
    [this.x, this.y] = [this.x + right, this.y + down].map((start, axis) => {
      const middle = this.#room[axis] / 2;
      return Math.min(middle, Math.max(middle - this.size[axis] * this.scale, start));
    });
    this.scene.setAttribute("transform", `translate(${this.x} ${this.y}) scale(${this.scale})`);
  }

  zoom(factor, [x, y] = this.#room.map((room) => room / 2)) {
    const scale = Math.min(3, Math.max(this.#fittingScale / 2, this.scale * factor));
    const growth = scale / this.scale - 1;
    this.scale = scale;
    this.move((this.x - x) * growth, (this.y - y) * growth);
  }

  #position(event) {
    const corner = this.canvas.getBoundingClientRect();
    return [event.clientX - corner.left, event.clientY - corner.top];
  }

  #drag(event) {
    const before = this.#pointers.get(event.pointerId);
    if (!before) return;
    const now = this.#position(event);
    const distance = (from, to) => Math.hypot(from[0] - to[0], from[1] - to[1]);
    const other = [...this.#pointers].find(([id]) => id !== event.pointerId)?.[1];
    this.#pointers.set(event.pointerId, now);
    this.#dragged += distance(before, now);
    // Capturing also keeps the end of a drag from being a click on a box.
    if (this.#dragged > DRAG_DISTANCE) this.canvas.setPointerCapture(event.pointerId);
    if (other) this.zoom(distance(now, other) / (distance(before, other) || 1), other);
    else this.move(now[0] - before[0], now[1] - before[1]);
  }

  // Until the graph is clicked, the plain wheel scrolls the page past it, as it does at its end.
  #wheel(event) {
    const zooms = event.ctrlKey || event.metaKey;
    if (!zooms && !this.canvas.contains(document.activeElement)) return;
    const before = `${[this.x, this.y]}`;
    if (zooms) this.zoom(Math.exp(-Math.max(-25, Math.min(25, event.deltaY)) / 100), this.#position(event));
    else this.move(-event.deltaX, -event.deltaY);
    if (zooms || before !== `${[this.x, this.y]}`) event.preventDefault();
  }

  #key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const direction = DIRECTIONS[event.key];
    if (direction && event.shiftKey) this.move(...direction.map((sign) => -sign * KEY_STEP));
    else if (event.key === "+" || event.key === "=") this.zoom(1.25);
    else if (event.key === "-") this.zoom(0.8);
    else if (event.key === "0") this.fit();
    else return;
    event.preventDefault();
  }
}
