// Asking the server. The page's address ends in #token=TOKEN, or on the board in #run=ID&token=TOKEN.

const TIMEOUT_MS = 5000;

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export function address() {
  const [, run, token] = location.hash.match(/^#?(?:run=(\w+)&?)?(?:token=)?(.*)$/s);
  try {
    return {run, token: decodeURIComponent(token)};
  } catch {  // it was cut inside an escape
    return {run, token};
  }
}

export function link(run, token = address().token) {
  return `#${run ? `run=${run}&` : ""}token=${encodeURIComponent(token)}`;
}

/** Throws Refused with the server's reason, or another error if there was no answer. */
export async function call(route, {method = "GET", body, patient = false} = {}) {
  const response = await fetch(route, {
    method,
    body: JSON.stringify(body),
    headers: {Authorization: `Bearer ${address().token.replace(/[^!-~]/g, "?")}`},
    signal: patient ? null : AbortSignal.timeout(TIMEOUT_MS),
  });
  if (response.status >= 502) throw new Error("A proxy got no answer.");
  const answer = await response.json();
  if (!response.ok) throw new Refused(response.status, answer.error);
  return answer;
}

/** Does `work` now and then every `pauseMs`, one at a time, until `signal` aborts. Returns a way to hurry it. */
export function repeat(work, pauseMs, signal) {
  let timer = null;
  let busy = false;
  let hurried = false;
  async function turn() {
    clearTimeout(timer);
    hurried = busy;
    if (busy || signal.aborted) return;
    busy = true;
    try {
      await work();
    } finally {
      busy = false;
      timer = setTimeout(turn, hurried ? 0 : pauseMs);
    }
  }
  timer = setTimeout(turn);
  return turn;
}
