// Polls the daemon's status for the header, the charts and the workers.

import { Chart } from "./charts.js";
import { element, request } from "./daemon.js";

const PERIOD_MS = 1000;
const field = (id) => document.getElementById(id);
const decode = new Chart("decode", ["now"]);
const prefill = new Chart("prefill", ["computed", "cached"]);
const cache = new Chart("cache", ["in use", "kept"], "%");
const drafts = new Chart("drafts", ["accepted"], "%");
let before = null;

function drawCharts(now) {
  const gain = (read) => (before?.pid === now.pid ? Math.max(0, read(now) - read(before)) : NaN);
  const rate = (read) => (1000 * gain(read)) / gain((status) => status.time);
  const pool = now.device.pages > 0 ? now.device : now.arena;
  decode.add(rate((status) => status.generated_tokens));
  prefill.add(rate((status) => status.computed_prompt_tokens), rate((status) => status.cached_tokens));
  cache.add((100 * pool.pages_used) / pool.pages, (100 * pool.pages_cached) / pool.pages);
  drafts.add((100 * gain((status) => status.draft?.accepted)) / gain((status) => status.draft?.drafted));
  before = now;
}

function workerRow(worker) {
  const name = element("small", "", [worker.device_name, worker.math].filter(Boolean).join(", "));
  return element(
    "tr",
    "",
    element("td", "", worker.device, name),
    element("td", "", worker.layers.join("–")),
    element("td", "", worker.roles.join(", ")),
    element("td", worker.state, worker.state),
    element("td", "", String(worker.restarts)),
  );
}

function show(status) {
  const { model, draft } = status;
  const facts = model ? [model.name, model.weight_type, `context ${model.context.toLocaleString()}`] : [];
  field("model").textContent = facts.join(" · ");
  field("state").textContent = field("state").className = status.state;
  field("load").textContent = `${status.running} running, ${status.waiting} waiting${draft ? ` · drafter: ${draft.kind}` : ""}`;
  field("workers").replaceChildren(...status.workers.map(workerRow));
  drawCharts({ ...status, time: performance.now() });
}

async function poll() {
  try {
    show(await (await request("lockstep/status", undefined, AbortSignal.timeout(10 * PERIOD_MS))).json());
  } catch (error) {
    field("state").className = "";
    field("state").textContent = error.name === "Error" ? error.message : "the daemon does not answer";
  }
  setTimeout(poll, PERIOD_MS);
}

poll();
