// The page of one run. `base` leads to its routes: it is empty on the run's own server, and runs/ID/ on the board.

import {Curves, colourOf} from "curves";
import {el, render} from "dom";
import {eventsTab, faultSteps} from "events";
import {duration, number} from "format";
import {processesTab} from "processes";
import {Refused, call, link, repeat} from "server";
import {settingsTab} from "settings";
import {badge, hasEnded, stateOf} from "state";
import {summary} from "summary";

const TABS = ["Curves", "Events", "Processes", "Settings"];
const NOTICE_MS = 8000;

class RunPage {
  #tab = "Curves";
  #heardAt = Date.now();
  #problem = null;
  #isFinal = false;
  #stacks = null;
  #notice = null;
  #pending = new Map();
  #curvesOf = null;
  #header = el("header");
  #top = el("div.stack");
  #panel = el("div.stack");

  constructor(view, base, signal) {
    Object.assign(this, {view, base, signal});
    this.curves = new Curves(repeat(() => this.#loadCurves(), 2000, signal), signal);
    this.refresh = repeat(() => this.#load(), 1000, signal);
    repeat(() => this.#draw(), 1000, signal);  // so that the waits which are shown keep counting
    if (!base) this.#awaitEnding();
    document.body.replaceChildren(this.#header, el("main.stack", this.#top, this.curves.node, this.#panel));
    this.#draw();
  }

  async #load() {
    if (this.#isFinal) return;
    try {
      const view = await call(`${this.base}view`);
      if (!this.#isFinal) this.view = view;
      this.#heardAt = Date.now();
      this.#problem = null;
    } catch (error) {
      this.#problem = error;
    }
    this.#draw();
  }

  async #loadCurves() {
    const {query} = this.curves;
    const version = `${query} ${this.view.status.steps} ${this.view.events.at(-1)?.time}`;
    if (this.#isFinal || version === this.#curvesOf) return;
    const charts = await call(`${this.base}curves?${query}`, {patient: true}).catch(() => null);  // #load reports it
    if (charts && !this.#isFinal && `${query}` === `${this.curves.query}`) {
      this.#curvesOf = version;
      this.curves.show(charts, [{colour: colourOf(0)}], faultSteps(this.view.events));
    }
  }

  /** A run's own server ends with it. It answers this request first, with all that the page needs from then on. */
  async #awaitEnding() {
    while (!this.#isFinal && !this.signal.aborted) {
      const ending = await call("ending", {patient: true}).catch(() => new Promise((resume) => setTimeout(resume, 1000)));
      if (ending?.view) {
        this.#isFinal = true;
        this.view = ending.view;
        this.curves.showFinal(ending.charts, [{colour: colourOf(0)}], faultSteps(this.view.events));
        this.#draw();
      }
    }
  }

  /** Says `doing` until the run has answered, and then what `done` makes of the answer. Returns whether it went well. */
  async #command(route, doing, done, options = {method: "POST"}) {
    this.#notice = null;
    this.#pending.set(route, {doing, since: Date.now()});
    this.#draw();
    let notice;
    try {
      notice = {text: done(await call(this.base + route, {...options, patient: true}))};
    } catch (error) {
      notice = {text: error instanceof Refused ? error.message : `${doing} got no answer.`, failed: true};
    }
    this.#pending.delete(route);
    this.#notice = {...notice, at: Date.now()};
    this.#draw();
    this.refresh();
    return !notice.failed;
  }

  #actions = {
    restart: (id) => this.#command(`workers/${id}/restart`, `Restarting worker ${id}`, () => `Worker ${id} is being replaced.`),
    change: (key, value) => this.#command("config", `Setting ${key}`, (now) => `${key} is now ${now[key]}.`, {method: "PATCH", body: {[key]: value}}),
    takeStacks: () => this.#command("stacks", "Asking for the stacks", (stacks) => {
      this.#stacks = {...stacks, time: Date.now() / 1000};
    }, {method: "GET"}),
  };

  #controls(enabled) {
    const button = (text, route, doing, done = () => null, question = null) => el("button", {
      id: route.replace("unpause", "pause"),
      disabled: !enabled || this.#pending.has(route),
      onclick: () => (!question || confirm(question)) && this.#command(route, doing, done),
    }, text);
    return el("div.row.buttons",
      this.view.status.state === "paused" ? button("Unpause", "unpause", "Unpausing") : button("Pause", "pause", "Pausing"),
      button("Checkpoint", "checkpoint", "Writing a checkpoint", ({path}) => `Saved as ${path.split(/[\\/]/).at(-1)}.`),
      button("Stop", "stop", "Stopping", () => null, "Checkpoint and stop this run?"));
  }

  #notices(state, silentS) {
    const notice = this.#notice;
    const silence = this.#problem?.status === 401 ? "The token is no longer accepted."
      : this.#problem instanceof Refused ? this.#problem.message : "It may be suspended, killed or out of reach.";
    return el("div.notices", {id: "notice", role: "status"},
      state === "silent" && el("p.bad", `Nothing has been heard of the run for ${duration(silentS)}, so these figures are old. ${silence}`),
      this.view.serves_http === false && state === "running" && el("p.soft", "It cannot be steered from here, as it has http.enabled=false."),
      [...this.#pending.values()].map(({doing, since}) => el("p.warn", `${doing}… ${Math.round((Date.now() - since) / 1000)} s`)),
      notice?.text && Date.now() - notice.at < NOTICE_MS * (notice.failed ? 4 : 1) && el("p", {class: notice.failed && "bad"}, notice.text));
  }

  #draw() {
    if (this.signal.aborted) return;
    const {view} = this;
    // A hidden tab asks seldom, so silence counts only once a request has failed.
    const silentS = (view.silent_s ?? 0) + (this.#problem ? (Date.now() - this.#heardAt) / 1000 : 0);
    const state = stateOf(view.status, silentS);
    const steerable = !hasEnded(view.status) && !["silent", "stopping"].includes(state) && view.serves_http !== false;
    const actions = steerable ? this.#actions : null;
    const faults = view.faults.reduce((sum, fault) => sum + (fault.event === "fault" ? fault.count : 0), 0);
    const choose = (tab) => {
      this.#tab = tab;
      this.#draw();
    };
    document.title = `${view.name}: ${state}`;
    render(this.#header,
      el("div.row", this.base && el("a", {href: link()}, "‹ All runs"), el("h1", view.name), badge(state, "state")),
      el("div.push", !hasEnded(view.status) && this.#controls(steerable)),
      this.#notices(state, silentS));
    render(this.#top, summary(view), el("nav", {role: "tablist"}, TABS.map((tab) =>
      el("button", {role: "tab", "aria-selected": `${tab === this.#tab}`, onclick: () => choose(tab)},
        tab, tab === "Events" && faults > 0 && el("span.count", number(faults))))));
    this.curves.node.hidden = this.#tab !== "Curves";
    render(this.#panel,
      this.#tab === "Events" && eventsTab(view),
      this.#tab === "Processes" && processesTab(view, this.#stacks, actions),
      this.#tab === "Settings" && settingsTab(view, actions));
  }
}

export const showRun = (view, base, signal) => new RunPage(view, base, signal);
