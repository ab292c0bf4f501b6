// Line charts of the last minute.

import { element } from "./daemon.js";

const WIDTH = 400, HEIGHT = 76, MARGIN = 6, POINTS = 60;

function svg(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

/** The next of 10, 20, 50, 100 and so on. */
function roundUp(value) {
  const decade = 10 ** Math.max(1, Math.floor(Math.log10(value)));
  return decade * [1, 2, 5, 10].find((step) => step * decade >= value);
}

export class Chart {
  constructor(id, names, unit = "") {
    const figure = document.getElementById(id);
    this.unit = unit;
    this.scale = svg("text", { x: MARGIN, y: 15 });
    this.series = names.map((name, index) => ({
      name,
      values: [],
      line: svg("path", { class: `series-${index}` }),
      readout: element("output", `series-${index}`),
    }));
    const drawing = svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, "aria-hidden": true });
    drawing.append(this.scale, ...this.series.map((each) => each.line).reverse());
    for (const { readout } of this.series) readout.ariaLive = "off";
    figure.firstElementChild.append(...this.series.map((each) => each.readout));
    figure.append(drawing);
  }

  text(value) {
    return Number.isFinite(value) ? Math.round(value).toLocaleString() + this.unit : "–";
  }

  /** One value for each series. NaN leaves a gap. */
  add(...values) {
    this.series.forEach((each, index) => (each.values = [...each.values, values[index]].slice(-POINTS)));
    const known = this.series.flatMap((each) => each.values).filter(Number.isFinite);
    const top = this.unit === "%" ? 100 : roundUp(Math.max(1, ...known));
    this.scale.textContent = this.text(top);
    for (const { name, values: all, line, readout } of this.series) {
      readout.textContent = `${name} ${this.text(all.at(-1))}`;
      const steps = all.map((value, index) => {
        const x = WIDTH - MARGIN - ((all.length - 1 - index) * (WIDTH - 2 * MARGIN)) / (POINTS - 1);
        const y = HEIGHT - MARGIN - (value / top) * (HEIGHT - 2 * MARGIN);
        return Number.isFinite(value) ? `${Number.isFinite(all[index - 1]) ? "L" : "M"}${x} ${y} h0` : "";
      });
      line.setAttribute("d", steps.join(""));
    }
  }
}
