// What has happened to a run: its faults, each with a count, and its events in order.

import {card, el, table} from "dom";
import {firstLine, moment, number, plural} from "format";

const BAD = ["fault", "failed", "outage", "restored", "unsaved", "damaged_checkpoint"];

export const stepOf = (event) => event.steps ?? event.at_step;
export const faultSteps = (events) => events.filter((event) => event.event === "fault").map(stepOf);

/** A first line that opens to the whole text, if there is more. */
export function report(key, summary, text) {
  return text && text !== summary ? el("details", {"data-key": key}, el("summary", summary), el("pre", text)) : el("div", summary);
}

function describe(event) {
  switch (event.event) {
    case "started":
      return `${plural(event["env.count"], "env")} in ${plural(event["workers.count"], "worker")}, seed ${event.seed}.`;
    case "evaluation":
      return `Return ${number(event.return_mean)} over ${plural(event.returns.length, "episode")}.` +
        `${event.failed ? ` ${event.failed} more failed.` : ""}${event.best ? " The best so far." : ""}`;
    case "checkpoint":
      return event.path.split(/[\\/]/).at(-1);
    default:
      return `${event.count > 1 ? `${number(event.count)} times so far: ` : ""}${event.message ?? event.reason ?? ""}`;
  }
}

/** A fault's message names the first process that had it. Here all of them are named. */
function faultSummary({who, count, message, action}) {
  return `${number(count)} × ${who.join(", ")} ${firstLine(message.slice(message.indexOf(action)))}`;
}

export function eventsTab({faults, events, status}) {
  const faultRows = faults.map((fault, index) => el("tr",
    el("td", {class: fault.event === "fault" ? "bad" : "warn"}, fault.event),
    el("td.wrap", report(`fault-${index}`, faultSummary(fault), fault.report)),
    el("td.extra.soft", moment(fault.last_time))));
  const eventRows = events.toReversed().map((event) => el("tr", {"data-key": `${event.time} ${event.event} ${event.pid}`},
    el("td.soft.time", moment(event.time)),
    el("td.number", number(stepOf(event))),
    el("td", {class: BAD.includes(event.event) ? "bad" : event.event === "warning" && "warn"}, event.event.replaceAll("_", " ")),
    el("td.wrap", report("report", firstLine(describe(event)), event.report ?? describe(event)))));
  const none = status.error ? "None, besides the one that ended the run." : "None.";
  return [
    card("Faults and warnings", el("div", {id: "faults"}, faults.length ? table(["", "what", el("th.extra", "last")], faultRows) : el("p.soft", none))),
    card("Events", el("div", {id: "events"}, table(["time", el("th.number", "step"), "event", ""], eventRows))),
  ];
}
