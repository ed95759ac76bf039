// A run's state, as the list and the run's own page show it.

import {el} from "dom";

const STALE_S = 4;

export const hasEnded = (status) => ["finished", "stopped", "failed"].includes(status.state);

/** `silentS` is how long nothing has been heard of the run. */
export function stateOf(status, silentS) {
  if (hasEnded(status)) return status.reason === "pruned" ? "pruned" : status.state;
  return silentS > STALE_S ? "silent" : status.outage ? "outage" : status.state;
}

export const badge = (state, id = null) => el("span.state", {id, class: state}, state);
