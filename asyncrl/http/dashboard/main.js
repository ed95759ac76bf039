// Chooses the page: one run, or the board with its list of runs.

import {showBoard} from "board";
import {el} from "dom";
import {showRun} from "run";
import {Refused, address, call, link} from "server";

let leaving = new AbortController();

function askForToken() {
  const {run, token} = address();
  const input = el("input", {"aria-label": "Token", autocomplete: "off", required: true});
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = link(run, input.value.trim());
  };
  document.body.replaceChildren(el("main", el("section", {id: "token"},
    el("h1", token ? "That token is wrong" : "This page needs a token"),
    el("p", token && "It may have been cut short, or be from before a restart. ",
      "A run keeps its token in http.json, and asyncrl board prints its own when it starts."),
    el("form.row", {onsubmit}, input, el("button", "Open")))));
}

async function open() {
  leaving.abort();
  leaving = new AbortController();
  const {signal} = leaving;
  const {run} = address();
  const base = run ? `runs/${run}/` : "";
  try {
    const view = await call(`${base}view`, {patient: true});
    if (signal.aborted) return;
    if (view.runs) showBoard(view, signal);
    else showRun(view, base, signal);
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) return askForToken();
    const reason = error instanceof Refused ? error.message : `The page could not be loaded: ${error.message}`;
    document.body.replaceChildren(el("main", el("section", el("p", reason), run && el("a", {href: link()}, "All runs"))));
  }
}

addEventListener("hashchange", open);
open();
