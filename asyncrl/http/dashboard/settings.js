// A run's settings, those that can be changed while it is live, and how it was started.

import {card, el, table} from "dom";
import {setting} from "format";

/** Why this value would end the run, if it would or soon might. */
function endsRun(key, value, status) {
  if (typeof value !== "number") return null;
  if (key === "total_steps" && value <= status.steps + 10 * status.steps_per_s) return `It has taken ${status.steps} steps`;
  if (key === "max_time_s" && value <= status.elapsed_s + 10) return `It has run for ${Math.round(status.elapsed_s)} s`;
  if (key === "stop_at_return" && !(status.return_mean !== null && value > status.return_mean)) return `Its mean return is ${status.return_mean ?? "not known yet"}`;
  if (key.endsWith("max_restarts") && value <= status.restarts) return "The next fault may be one too many";
  if (key.endsWith("timeout_s") && value < 1) return "That deadline is under a second";
  return null;
}

function changeForm(key, status, change) {
  const onsubmit = async (event) => {
    event.preventDefault();
    const form = event.target;
    const text = form.elements.value.value.trim();
    const parsed = Number(text.replaceAll("_", "") || NaN);
    const value = text === "null" ? null : Number.isFinite(parsed) ? parsed : text;
    const reason = endsRun(key, value, status);
    if (reason && !confirm(`${reason}, so ${key}=${text} can end the run. Set it?`)) return;
    if (await change(key, value)) form.reset();
  };
  return el("form.row", {onsubmit}, el("input", {name: "value", "aria-label": `New ${key}`, autocomplete: "off", required: true}), el("button", "Set"));
}

function origin({command, versions, git}) {
  return [
    el("pre", command),
    el("p.soft", Object.entries(versions).map((pair) => pair.join(" ")).join(", ")),
    git && el("p.soft", `Commit ${git.commit} of ${git.root}${git.dirty ? ", with changes that were not committed" : ""}`),
  ];
}

/** `actions` is null for a run that cannot be steered. */
export function settingsTab({settings, given, live_keys, provenance, status}, actions) {
  const row = (key, ...more) => el("tr", {"data-key": key, class: given.includes(key) && "given"},
    el("td.key", key), el("td.wrap", setting(settings[key])), more);
  return [
    actions && card("Change while it runs", el("div", {id: "live"},
      table(["setting", "now", ""], live_keys.map((key) => row(key, el("td", changeForm(key, status, actions.change))))))),
    provenance.length > 0 && card("How it was started", provenance.map(origin)),
    card("All settings", el("div", {id: "settings"},
      table(["setting", given.length ? "value, in bold if it was given" : "value"], Object.keys(settings).map((key) => row(key))))),
  ];
}
