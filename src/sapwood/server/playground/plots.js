// Draws the last minute of a few figures.
"use strict";

const WINDOW_S = 60;
const [PLOT_WIDTH, PLOT_TOP, PLOT_BOTTOM] = [260, 14, 114]; // As the grid in the page's template.

class Plot {
  // `series` maps the names of a point's fields to their labels.
  constructor(title, series, { unit = "", top } = {}) {
    const root = byId("plot").content.firstElementChild.cloneNode(true);
    byId("plots").append(root);
    root.querySelector("figcaption").textContent = title;
    this.unit = unit;
    this.top = top;
    this.topLabel = root.querySelector(".top");
    this.series = Object.entries(series).map(([name, label], index) => {
      const entry = add(root.querySelector(".legend"), "span", `series${index}`);
      const value = add(entry, "b", name, "-");
      entry.append(` ${label}`);
      const area = add(root.querySelector("svg"), "polygon", `series${index}`);
      const line = add(root.querySelector("svg"), "polyline", `series${index}`);
      return { name, value, area, line };
    });
  }

  draw(points) {
    const last = points.at(-1);
    const values = this.series.flatMap(({ name }) => points.map((point) => point[name] ?? 0));
    const top = this.top ?? roundUp(Math.max(1, ...values));
    const x = (point) => PLOT_WIDTH * (1 - (last.time_s - point.time_s) / WINDOW_S);
    const y = (value) => PLOT_BOTTOM - ((PLOT_BOTTOM - PLOT_TOP) * value) / top;
    this.topLabel.textContent = figure(top) + this.unit;
    for (const { name, value, area, line } of this.series) {
      const known = points.filter((point) => point[name] !== null);
      const path = known.map((point) => `${x(point)},${y(point[name])}`).join(" ");
      const floor = known.length ? `${x(known.at(-1))},${y(0)} ${x(known[0])},${y(0)}` : "";
      line.setAttribute("points", path);
      area.setAttribute("points", `${path} ${floor}`);
      value.textContent = last[name] === null ? "-" : figure(last[name]) + this.unit;
    }
  }
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((times) => times * power >= value);
}
