// One metric's chart, drawn by uPlot once it has scrolled into view.

import {el, render} from "dom";
import {duration, number, tick} from "format";

const MOST_ROWS = 12;
const TIME_TICKS = [0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, ...[1, 2, 5, 10, 20, 30].map((minutes) => 60 * minutes),
  ...[1, 2, 4, 6, 12, 24, 48, 120, 240, 720, 2400].map((hours) => 3600 * hours)];

const style = (name) => getComputedStyle(document.body).getPropertyValue(name);

/** A moving average that does not lean towards zero at its start. */
function smoothed(values, weight) {
  let sum = 0;
  let total = 0;
  return values.map((value) => {
    if (value === null) return null;
    sum = weight * sum + value;
    total = weight * total + 1;
    return sum / total;
  });
}

export class Chart {
  #plot = null;
  #shape = "";
  #visible = false;
  #shown = null;
  #canvas = el("div.canvas");
  #tip = el("div.tip", {hidden: true});
  #latest = el("span.latest");

  constructor(name, onZoom, signal) {
    this.onZoom = onZoom;
    const title = el("button.plain", {title: "Enlarge or shrink", onclick: () => this.node.classList.toggle("large")}, name);
    this.node = el("figure", {"data-metric": name}, el("figcaption", title, this.#latest), this.#canvas, this.#tip);
    const inView = new IntersectionObserver((entries) => {
      this.#visible = entries.at(-1).isIntersecting;
      this.#draw();
    }, {rootMargin: "200px"});
    const resized = new ResizeObserver(() => this.#visible && this.#plot?.setSize(this.#size()));
    inView.observe(this.#canvas);
    resized.observe(this.#canvas);
    signal.addEventListener("abort", () => {
      inView.disconnect();
      resized.disconnect();
      this.#plot?.destroy();
    });
  }

  /** `shown` has the chart's x and lines, the series that those belong to, the options, and the steps to mark. */
  show(shown) {
    this.#shown = shown;
    const {lines, options} = shown;
    render(this.#latest, lines.length === 1 && !options.window && number(lines[0].mean.at(-1), 6));
    this.#draw();
  }

  #size() {
    return {width: this.#canvas.clientWidth, height: this.#canvas.clientHeight};
  }

  #draw() {
    if (!this.#visible || !this.#shown) return;
    const {x, lines, series, options} = this.#shown;
    const prepared = (values) => smoothed(values, options.smoothing).map((y) => options.log && y <= 0 ? null : y);
    const banded = lines.flatMap((line, index) => line.low ? [index] : []);
    const edges = banded.flatMap((index) => [lines[index].high, lines[index].low]);
    const data = [x, ...lines.map((line) => prepared(line.mean)), ...edges.map(prepared)];
    const colours = series.map((one) => one.colour);
    const shape = JSON.stringify([colours, banded, options.log, options.axis, style("--text")]);
    if (shape === this.#shape) {
      this.#plot.setSize(this.#size());
      this.#plot.setData(data);
    } else {
      this.#shape = shape;
      this.#plot?.destroy();
      this.#plot = new uPlot(this.#settings(colours, banded, options), data, this.#canvas);
    }
  }

  #settings(colours, banded, {log, axis}) {
    const look = {stroke: style("--soft"), grid: {stroke: style("--grid"), width: 1}, ticks: {show: false}, font: "12px system-ui"};
    const labels = (format) => (_, values) => values.map((value) => value === null ? "" : format(value));
    const edge = {width: 0, auto: false, points: {show: false}};
    const firstEdge = 1 + colours.length;
    return {
      ...this.#size(),
      padding: [8, 22, 0, 0],
      legend: {show: false},
      focus: {alpha: colours.length > 1 && !banded.length ? 0.3 : 1},
      cursor: {y: false, points: {show: false}, drag: {setScale: false, dist: 8}, focus: {prox: 16}},
      scales: {
        x: {time: false, range: (_, low, high) => this.#shown.options.window ?? [0, high || 1]},
        y: log ? {distr: 3} : {range: (plot, low, high) => this.#rangeOf(plot.data.slice(firstEdge), low, high)},
      },
      axes: [
        {...look, size: 26, space: 70, ...axis === "steps" ? {values: labels(tick)} : {values: labels(duration), incrs: TIME_TICKS}},
        {...look, space: 32, values: labels(tick), size: (_, texts) => 14 + 7 * Math.max(3, ...(texts ?? []).map((text) => text.length))},
      ],
      series: [{}, ...colours.map((stroke) => ({stroke, width: 1.6, points: {fill: stroke, size: 4, space: 16}})), ...banded.flatMap(() => [edge, edge])],
      bands: banded.map((index, place) => ({series: [firstEdge + 2 * place, firstEdge + 2 * place + 1], fill: colours[index].replace(")", " / 13%)")})),
      hooks: {
        setCursor: [(plot) => this.#showValues(plot)],
        setSelect: [(plot) => this.#zoom(plot)],
        drawAxes: [(plot) => this.#drawMarks(plot)],
      },
    };
  }

  /** The lines set the scale. A band from few seeds is very wide, and may stretch it only a little. */
  #rangeOf(edges, low, high) {
    if (low === null) return [0, 1];
    const span = high - low > 1e-9 * Math.abs(high) ? high - low : Math.abs(high) || 1;
    const values = edges.flat().filter((value) => value !== null);
    const least = Math.max(values.reduce((a, b) => Math.min(a, b), low), low - span / 4);
    const most = Math.min(values.reduce((a, b) => Math.max(a, b), high), high + span / 4);
    return [least - span / 25, most + span / 25];
  }

  #zoom(plot) {
    const {left, width} = plot.select;
    plot.setSelect({width: 0, height: 0}, false);
    if (width) this.onZoom([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
  }

  #drawMarks(plot) {
    const {ctx, bbox} = plot;
    const height = 8 * devicePixelRatio;
    ctx.save();
    ctx.fillStyle = style("--red");
    for (const step of this.#shown.options.axis === "steps" ? this.#shown.marks : []) {
      const left = plot.valToPos(step, "x", true);
      if (left >= bbox.left && left <= bbox.left + bbox.width) ctx.fillRect(left - 1, bbox.top + bbox.height - height, height / 4, height);
    }
    ctx.restore();
  }

  #showValues(plot) {
    const {idx, left, top} = plot.cursor;
    const {x, lines, series, options} = this.#shown;
    this.#tip.hidden = idx === null || idx >= x.length;
    if (this.#tip.hidden) return;
    const pointed = plot.posToVal(top, "y");
    const rows = lines
      .map((line, index) => ({...series[index], line, value: line.mean[idx]}))
      .filter((row) => row.value !== null)
      .sort((a, b) => Math.abs(a.value - pointed) - Math.abs(b.value - pointed))
      .slice(0, MOST_ROWS)
      .sort((a, b) => b.value - a.value);
    const spread = ({high, runs}, value) => runs && `${high[idx] === null ? "" : `± ${number(high[idx] - value, 2)}, `}n = ${runs[idx]}`;
    render(this.#tip,
      el("div.soft", options.axis === "steps" ? `step ${number(x[idx])}` : duration(x[idx])),
      rows.map(({colour, label, line, value}) => el("div",
        el("i.swatch", {style: `background: ${colour}`}), el("b", number(value, 6)), el("span.soft", spread(line, value)), label)));
    const [figure, pointer] = [this.node.getBoundingClientRect().left, plot.over.getBoundingClientRect().left + left];
    const width = this.#tip.offsetWidth;
    const fitsRight = pointer + 20 + width < document.documentElement.clientWidth;
    this.#tip.style.left = `${Math.max(fitsRight ? pointer + 14 : pointer - 14 - width, 4) - figure}px`;
  }
}
