// A run's processes: where their time goes, and where each is now.

import {card, el, table} from "dom";
import {report} from "events";
import {moment, number, percent} from "format";

export const bar = (...parts) => el("div.bar", parts.map(([share, colour]) => el("div", {style: `width: ${100 * share}%; background: var(--${colour})`})));

function timeSplit(split) {
  if (!split) return el("p.soft", "It has not been measured.");
  return [
    el("p", {id: "limit"}, el("b", `Limited by the ${split.limit}. `), split.advice),
    `Workers: ${percent(split.workers_in_envs)} in envs, ${percent(split.workers_in_inference)} in inference, ${percent(split.workers_idle)} idle`,
    bar([split.workers_in_envs, "green"], [split.workers_in_inference, "amber"]),
    `Learner: ${percent(split.learner_busy)} busy`,
    bar([split.learner_busy, "blue"]),
  ];
}

function processTable(status, restart) {
  const onCluster = status.workers.some((worker) => worker.node);
  const slow = status.bottleneck?.slow_worker?.match(/^worker \d+/)?.[0];
  const others = ["learner", "inference", "evaluator"].filter((name) => status[name]?.state).map((name) => [name, status[name]]);
  const rows = [...status.workers.map((worker) => [`worker ${worker.id}`, worker]), ...others].map(([name, child]) => el("tr", {"data-key": name},
    el("td", name, name === slow && el("span.warn", " slow"), child.device && el("span.soft", ` ${child.device}`)),
    onCluster && el("td", child.node),
    el("td", child.state),
    el("td.number.extra", child.pid),
    el("td.number.extra", child.envs),
    el("td.number", "share" in child && percent(child.share)),
    el("td.number.extra", child.memory_mb > 0 && `${number(Math.round(child.memory_mb))} MB`),
    el("td.number.extra", child.restarts),
    el("td", "id" in child && restart && el("button", {onclick: () => restart(child.id)}, "Restart"))));
  const figures = [["pid", ".extra"], ["envs", ".extra"], ["steps", ""], ["memory", ".extra"], ["restarts", ".extra"]];
  const headings = ["who", ...onCluster ? ["node"] : [], "state", ...figures.map(([text, kind]) => el(`th.number${kind}`, text)), ""];
  return el("div", {id: "processes"}, table(headings, rows));
}

/** `actions` is null for a run that cannot be steered. */
export function processesTab({status}, stacks, actions) {
  const where = (process) => [process.who, process.state, process.phase, process.where].filter(Boolean).join(" · ");
  return [
    card("Where the time goes", timeSplit(status.bottleneck)),
    card("Processes", processTable(status, actions?.restart)),
    (actions || stacks) && card("Stacks", el("div", {id: "stacks"},
      el("div.row", el("button", {onclick: actions?.takeStacks, disabled: !actions}, "Show where each process is"),
        stacks && el("span.soft", `As of ${moment(stacks.time)}`)),
      stacks?.processes.map((process) => report(process.who, where(process), process.stack)))),
  ];
}
