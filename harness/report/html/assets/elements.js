// Small parts that the table and the failures share. The page joins all scripts into one module.

/** Strings become text nodes, so nothing that a user wrote is ever parsed as markup. */
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

const span = (className, ...children) => element("span", { className }, ...children);
const grouped = (number) => number.toLocaleString("en");

/** Three significant digits, or all of them before the point. */
function figure(value) {
  if (value === null) return "";
  const size = Math.abs(value);
  if (size > 0 && size < 0.1) return value.toPrecision(2);
  return value.toFixed(size >= 99.95 ? 0 : size >= 9.995 ? 1 : 2);
}

function duration(microseconds) {
  if (microseconds === null) return "";
  const [unit, size] = [["s", 1e6], ["ms", 1e3]].find(([, size]) => microseconds >= size * 0.9995) ?? ["µs", 1];
  return `${figure(microseconds / size)} ${unit}`;
}

const statusBadge = (row) => span(`status ${row.status}`, row.status);

/** Shows a list a page at a time, which keeps sorting and typing quick however long the run is. */
class Pager {
  constructor(node, size, draw) {
    Object.assign(this, { node, size, draw });
    this.label = element("span", { role: "status" });
    this.previous = element("button", { type: "button", onclick: () => this.turn(-1) }, "Previous");
    this.next = element("button", { type: "button", onclick: () => this.turn(1) }, "Next");
    node.append(this.previous, this.next, this.label);
  }

  show(items, describe, start = 0) {
    Object.assign(this, { items, describe, start });
    const end = Math.min(start + this.size, items.length);
    const paged = items.length > this.size;
    this.previous.hidden = this.next.hidden = !paged;
    this.previous.disabled = start === 0;
    this.next.disabled = end === items.length;
    this.label.textContent = (paged ? `${grouped(start + 1)}–${grouped(end)} of ` : "") + describe;
    this.draw(items.slice(start, end));
  }

  turn(pages) {
    this.show(this.items, this.describe, this.start + pages * this.size);
    this.node.closest("section").scrollIntoView();
  }
}
