// A chart for every metric, under the controls that they share.

import {Chart} from "chart";
import {el, render} from "dom";

const HUES = [212, 28, 158, 328, 262, 48, 190, 0, 85, 292];
const LIGHTNESS = [46, 66, 30];
const FIRST = ["return_mean", "eval/return_mean", "length_mean", "steps_per_s"];
const COUNTERS = ["updates", "episodes", "policy_version"];
const SECTIONS = ["Results", "Info", "Learning", "Evaluation", "Counters"];

export const colourOf = (place) =>
  `hsl(${HUES[place % HUES.length]} 72% ${LIGHTNESS[Math.floor(place / HUES.length) % LIGHTNESS.length]}%)`;

function sectionOf(metric) {
  if (FIRST.includes(metric)) return "Results";
  if (COUNTERS.includes(metric)) return "Counters";
  return metric.startsWith("eval/") ? "Evaluation" : /^info(_sum)?\//.test(metric) ? "Info" : "Learning";
}

export class Curves {
  #options = {axis: "steps", window: null, smoothing: 0, log: false, filter: ""};
  #charts = new Map();
  #content = {charts: {}, series: [], marks: []};
  #controls = el("div.row.controls");
  #empty = el("p.soft");
  #sections = new Map(SECTIONS.map((title) => [title, el(`div.charts.${title.toLowerCase()}`, {hidden: true}, el("h2", title))]));
  #offline = false;
  node = el("div", {id: "curves"}, this.#controls, this.#empty, [...this.#sections.values()]);

  /** `reload` is called when `query` has changed. */
  constructor(reload, signal) {
    this.reload = reload;
    this.signal = signal;
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#draw(), {signal});
  }

  get query() {
    const {axis, window} = this.#options;
    return new URLSearchParams({axis, ...window && {from: window[0], to: window[1]}});
  }

  /** Each of `series` has a label and a colour. `marks` are the steps of faults. */
  show(charts, series, marks = []) {
    this.#content = {charts, series, marks};
    this.#draw();
  }

  /** Show the last charts that there will be. They are by steps, and of the whole run. */
  showFinal(...content) {
    this.#offline = true;
    Object.assign(this.#options, {axis: "steps", window: null});
    this.show(...content);
  }

  #set(changes) {
    Object.assign(this.#options, changes);
    if ("axis" in changes || "window" in changes) this.reload();
    this.#draw();
  }

  #draw() {
    const {charts, series, marks} = this.#content;
    const options = this.#options;
    const names = [...new Set([...FIRST, ...Object.keys(charts)])].filter((name) => name in charts && name.includes(options.filter));
    for (const name of names) {
      if (!this.#charts.has(name)) this.#add(name);
      this.#charts.get(name).show({...charts[name], series, marks, options});
    }
    for (const [name, chart] of this.#charts) chart.node.hidden = !names.includes(name);
    for (const [title, section] of this.#sections) section.hidden = !names.some((name) => sectionOf(name) === title);
    render(this.#empty, !names.length && (options.filter ? "No metric has that in its name." : "There are no updates to show."));
    this.#drawControls();
  }

  #add(name) {
    const chart = new Chart(name, (window) => this.#set({window}), this.signal);
    chart.node.style.order = FIRST.indexOf(name) + 1;
    chart.node.ondblclick = () => this.#set({window: null});
    this.#charts.set(name, chart);
    this.#sections.get(sectionOf(name)).append(chart.node);
  }

  #drawControls() {
    const {axis, window, log} = this.#options;
    const along = (name, text) => el("button",
      {"aria-pressed": `${axis === name}`, disabled: this.#offline, onclick: () => this.#set({axis: name, window: null})}, text);
    render(this.#controls,
      el("input", {type: "search", placeholder: "Find a metric", "aria-label": "Find a metric",
        oninput: (event) => this.#set({filter: event.target.value.trim()})}),
      el("span.choice", along("steps", "Steps"), along("elapsed_s", "Time")),
      el("button", {"aria-pressed": `${log}`, onclick: () => this.#set({log: !log})}, "Log scale"),
      el("label", "Smoothing", el("input", {type: "range", min: 0, max: 0.98, step: 0.02, value: 0,
        oninput: (event) => this.#set({smoothing: Number(event.target.value)})})),
      window ? el("button", {onclick: () => this.#set({window: null})}, "Zoom out") : el("span.soft.extra", "Drag across a chart to zoom"),
      axis === "steps" && this.#content.marks.length > 0 && el("span.soft", el("i.mark"), "fault"));
  }
}
