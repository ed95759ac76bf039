// The top of a run's page: what is wrong, if anything, and the main figures.

import {el} from "dom";
import {report, stepOf} from "events";
import {duration, firstLine, number, plural} from "format";
import {bar} from "processes";
import {hasEnded} from "state";

const REASONS = {request: "on request", pruned: "because its sweep pruned it", cancelled: "by its program"};
/** A warning stays at the top for so long, or for as long as no update follows it. */
const RECENT_S = 30;

function alerts({status, events}) {
  const {error, outage} = status;
  const isRecent = (event) => stepOf(event) === status.steps || Date.now() / 1000 - event.time < RECENT_S;
  const latest = hasEnded(status) || outage ? null : events.findLast((event) => ["warning", "fault", "restored", "code_changed"].includes(event.event));
  return [
    error && el("section.alert.bad", {id: "error"}, el("h2", `The run failed at step ${number(status.steps)}`), el("pre", error.report)),
    outage && el("section.alert.bad", {id: "outage"}, `${plural(outage.envs_down, "env")} down for ${duration(outage.since_s)}: ${firstLine(outage.cause)}`),
    latest && isRecent(latest) && el("section.alert.warn", {id: "recent"},
      report("recent", `${firstLine(latest.message)}${latest.where ? ` (${latest.where})` : ""}`, latest.report)),
  ];
}

function outcome({state, reason, waiting_for, checkpoint, bottleneck, outage}) {
  const saved = checkpoint ? `The last checkpoint is from step ${number(checkpoint.steps)}.` : "There is no checkpoint.";
  if (state === "finished") return `Finished on reaching ${reason}. ${saved}`;
  if (state === "stopped") return `Stopped ${REASONS[reason] ?? `by ${reason}`}. ${saved}`;
  if (state === "failed") return saved;
  return [!outage && bottleneck?.slow_worker && bottleneck.advice, waiting_for && `Waiting for ${waiting_for}.`].filter(Boolean).join(" ") || saved;
}

export function summary(view) {
  const {status, events} = view;
  const lost = events.reduce((sum, event) => sum + (event.steps_lost ?? 0), 0);
  const tiles = [
    [number(status.return_mean), "mean return"],
    status.evaluation?.returns && [number(status.evaluation.return_mean), "in evaluation"],
    [number(status.steps), `of ${number(status.total_steps)} steps`],
    [number(status.steps_per_s, 3), "steps per second"],
    [duration(status.elapsed_s), "elapsed"],
    !hasEnded(status) && [duration(status.eta_s), "left"],
    [number(status.restarts), status.restarts === 1 ? "restart" : "restarts"],
    status.episodes_cut > 0 && [number(status.episodes_cut), "episodes cut"],
    lost > 0 && [number(lost), "steps lost"],
  ];
  return [
    el("div.alerts", alerts(view)),
    el("section",
      el("div.tiles", {id: "tiles"}, tiles.filter(Boolean).map(([value, meaning]) => el("div", el("b", value), el("span.soft", meaning)))),
      bar([Math.min(1, status.steps / status.total_steps), "blue"]),
      el("div.soft", {id: "outcome"}, outcome(status))),
  ];
}
