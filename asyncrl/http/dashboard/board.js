// The board: a list of runs, and a comparison of those that are ticked.

import {Curves, colourOf} from "curves";
import {el, render, table} from "dom";
import {number, plural, setting} from "format";
import {call, link, repeat} from "server";
import {badge, stateOf} from "state";

/** Until the user chooses, so many of the latest runs are compared. */
const AT_FIRST = 30;

/** With numbers in their order, so that lr=0.001 comes before lr=0.01, and seed=2 before seed=10. */
function byName(...names) {
  const [a, b] = names.map((name) => name.split(/(\d+(?:\.\d+)?(?:e-\d+)?)/));
  const orders = a.map((part, index) => index % 2 ? part - b[index] : part.localeCompare(b[index] ?? ""));
  return orders.find(Boolean) ?? a.length - b.length;
}

const ORDERS = {
  name: (a, b) => byName(a.name, b.name),
  return: (a, b) => (b.return_mean ?? -Infinity) - (a.return_mean ?? -Infinity) || 0,
  latest: (a, b) => b.changed - a.changed,
};
/** It outlasts a visit to a run's own page. */
const choice = {ticked: null, filter: "", order: "name", bySeed: false, metric: "return_mean"};

const swatch = (series) => el("i.swatch", {style: series && `background: ${series.colour}`});

class Board {
  #comparison = {series: [], charts: {}};
  #compared = null;
  #problem = null;
  #header = el("header");
  #list = el("aside");
  #ranking = el("section", {id: "ranking"});

  constructor(listing, signal) {
    Object.assign(this, {listing, signal});
    this.compare = repeat(() => this.#attempt(() => this.#loadComparison()), 3000, signal);
    this.curves = new Curves(this.compare, signal);
    let isFirst = true;
    repeat(async () => {
      if (!isFirst) await this.#attempt(async () => { this.listing = await call("view", {patient: true}); });
      isFirst = false;
    }, 3000, signal);
    document.title = `${listing.name}: asyncrl board`;
    document.body.replaceChildren(this.#header, el("main.board", this.#list, el("div.stack", this.#ranking, this.curves.node)));
    this.#draw();
  }

  get #matching() {
    const words = choice.filter.toLowerCase().split(/\s+/);
    const text = (run) => `${run.name} ${run.label} ${stateOf(run, run.silent_s)}`.toLowerCase();
    return this.listing.runs.filter((run) => words.every((word) => text(run).includes(word)));
  }

  get #ticked() {
    const runs = this.#matching;
    return choice.ticked ? runs.filter((run) => choice.ticked.has(run.id)) : runs.sort(ORDERS.latest).slice(0, AT_FIRST);
  }

  async #attempt(load) {
    try {
      await load();
      this.#problem = null;
    } catch (error) {
      this.#problem = error.status ? error.message : "The board does not answer, so these figures are old.";
    }
    this.#draw();
  }

  #query() {
    const {query} = this.curves;
    query.set("runs", this.#ticked.sort(ORDERS.name).map((run) => run.id).join("."));
    query.set("metric", choice.metric);
    if (choice.bySeed) query.set("by_seed", "");
    return `${query}`;
  }

  async #loadComparison() {
    const query = this.#query();
    const version = `${query} ${this.#ticked.map((run) => `${run.state} ${run.steps}`).sort()}`;
    if (version === this.#compared) return;
    const comparison = await call(`comparison?${query}`, {patient: true});
    for (const series of comparison.series) series.colour = colourOf(series.place);
    this.#compared = version;
    this.#comparison = comparison;
    this.curves.show(comparison.charts, comparison.series);
  }

  #choose(changes) {
    Object.assign(choice, changes);
    this.#draw();
    this.compare();
  }

  #tick(runs, on) {
    const ticked = new Set(choice.ticked ?? this.#ticked.map((run) => run.id));
    for (const run of runs) ticked[on ? "add" : "delete"](run.id);
    this.#choose({ticked});
  }

  #draw() {
    if (this.signal.aborted) return;
    const {name, runs, unreadable} = this.listing;
    const states = Object.groupBy(runs, (run) => stateOf(run, run.silent_s));
    render(this.#header,
      el("div.row", el("h1", name), el("span.soft", Object.entries(states).map(([state, all]) => `${all.length} ${state}`).join(", "))),
      el("div.notices", {id: "notice", role: "status"}, [this.#problem, ...unreadable.slice(0, 3)].map((text) => text && el("p.bad", text))));
    this.#drawList();
    this.#drawRanking();
  }

  #drawList() {
    const runs = this.#matching.sort(ORDERS[choice.order]);
    const ticked = new Set(this.#ticked);
    const seriesOf = new Map(this.#comparison.series.flatMap((series) => series.ids.map((id) => [id, series])));
    const option = (order) => el("option", {value: order, selected: order === choice.order}, `by ${order}`);
    const row = (run) => el("li", {"data-key": run.id},
      el("label", el("input", {type: "checkbox", checked: ticked.has(run), "aria-label": `Compare ${run.name}`,
        onchange: (event) => this.#tick([run], event.target.checked)}), swatch(seriesOf.get(run.id))),
      el("div",
        el("a", {href: link(run.id), title: run.label}, run.name),
        el("div.soft", badge(stateOf(run, run.silent_s)), ` ${number(run.steps)} steps`, run.restarts > 0 && `, ${plural(run.restarts, "restart")}`)),
      el("b", {title: "mean return"}, number(run.return_mean)));
    render(this.#list,
      el("input", {type: "search", value: choice.filter, placeholder: "Filter by name, setting or state", "aria-label": "Filter the runs",
        oninput: (event) => this.#choose({filter: event.target.value})}),
      el("div.row",
        el("button", {onclick: () => this.#tick(runs, true)}, "All"),
        el("button", {onclick: () => this.#tick(runs, false)}, "None"),
        el("select", {"aria-label": "Order", onchange: (event) => this.#choose({order: event.target.value})}, Object.keys(ORDERS).map(option)),
        el("span.soft.push", `${ticked.size} of ${runs.length}`)),
      el("ul", {id: "runs"}, runs.map(row)));
  }

  #drawRanking() {
    const {series, charts} = this.#comparison;
    const keys = Object.keys(series[0]?.settings ?? {});
    const named = choice.bySeed || !keys.length;
    const row = (one) => el("tr",
      el("td", swatch(one), named && one.label),
      el("td.number", el("b", number(one.mean))),
      el("td.number", one.low === null ? "–" : `${number(one.low)} to ${number(one.high)}`),
      el("td.number", one.runs),
      el("td.warn", one.notes.join("; ")),  // before the settings, which may run off the screen
      keys.map((key) => el("td.value", {title: setting(one.settings[key])}, setting(one.settings[key]))),
      el("td.rest"));
    const metrics = [...new Set([choice.metric, ...Object.keys(charts)])].sort();
    const figures = ["last value", "95% interval", "runs"].map((text) => el("th.number", text));
    const advice = this.listing.runs.length ? "Tick runs to compare them." : "There are no runs here yet. They appear as they start.";
    render(this.#ranking,
      el("div.row",
        el("h2", "Ranked by"),
        el("select", {"aria-label": "Rank by", onchange: (event) => this.#choose({metric: event.target.value})},
          metrics.map((name) => el("option", {"data-key": name, selected: name === choice.metric}, name))),
        el("label.push", el("input", {type: "checkbox", checked: !choice.bySeed,
          onchange: (event) => this.#choose({bySeed: !event.target.checked})}), "Average over seeds")),
      this.#ticked.length ? table(["", ...figures, "", ...keys, ""], series.map(row)) : el("p.soft", advice));
  }
}

export const showBoard = (listing, signal) => new Board(listing, signal);
