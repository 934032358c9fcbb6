// The admin page. All that the proxy tells it goes in as text, never as markup.

const INTERVAL = 1000;
const SAMPLES = 60;
const ROWS = 10;
const CONSEQUENCES = {
  activate: "It catches up, and rows that differ from the lead's are overwritten.",
  deactivate: "It stays out until it is activated. If it leads, another node takes over first.",
  promote: "Transactions pause briefly while the lead changes.",
};

const $ = (selector, root = document) => root.querySelector(selector);
const cards = new Map();
const series = { commits: [], reads: [], wait: [] };
let totals = null;
let shownNames = "";

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  made.append(...children);
  return made;
}

// Leaves what has not changed alone, so that it can be selected and copied.
function fill(parent, children) {
  if (parent.textContent !== children.map((child) => child.textContent).join("")) parent.replaceChildren(...children);
}

const fillTable = (body, rows) => fill(body, rows.map((cells) => element("tr", ...cells.map((cell) => element("td", cell)))));

async function call(path, method = "GET") {
  const signal = method === "GET" ? AbortSignal.timeout(5 * INTERVAL) : null;
  const response = await fetch(path, { method, signal, headers: { Authorization: `Bearer ${sessionStorage.token}` } });
  if (!response.ok) throw Object.assign(new Error((await response.json()).error), { status: response.status });
  return path === "metrics" ? response.text() : response.json();
}

function tell(text, tone) {
  Object.assign($("#verdict"), { textContent: text, className: tone });
  document.title = `Lockstep: ${text}`;
}

function confirmThen(action, name) {
  const verb = action[0].toUpperCase() + action.slice(1);
  $("#question").textContent = `${verb} node ${name}? ${CONSEQUENCES[action]}`;
  $("#yes").textContent = verb;
  $("#yes").onclick = () => {
    $("dialog").close();
    $("#notice").hidden = true;
    call(`v1/nodes/${encodeURIComponent(name)}/${action}`, "POST").catch((error) =>
      Object.assign($("#notice"), { textContent: error.message, hidden: false }),
    );
  };
  $("dialog").showModal();
}

function showNode(node) {
  if (!cards.has(node.name)) cards.set(node.name, $("#nodes").appendChild($("#node").content.firstElementChild.cloneNode(true)));
  const card = cards.get(node.name);
  const { progress } = node;
  const action = ["inactive", "failed"].includes(node.state) ? "activate" : "deactivate";
  const texts = {
    name: node.name,
    state: node.lead ? `${node.state}, lead` : node.state,
    address: `${node.host}:${node.port}`,
    behind: node.behind ?? "–",
    load: node.load,
    weight: node.weight,
    reason: progress ? `${progress.strategy}: ${progress.tables_done} of ${progress.tables_total} tables` : node.reason,
    toggle: action === "activate" ? "Activate" : "Deactivate",
  };
  Object.entries(texts).forEach(([part, text]) => ($(`.${part}`, card).textContent = text));
  Object.assign(card, { className: `card ${node.state}`, id: `node-${node.name}` });
  $("progress", card).hidden = node.state !== "syncing";
  if (progress?.tables_total) $("progress", card).value = progress.tables_done / progress.tables_total;
  else $("progress", card).removeAttribute("value");
  $(".toggle", card).onclick = () => confirmThen(action, node.name);
  Object.assign($(".promote", card), { hidden: node.lead || node.state !== "active", onclick: () => confirmThen("promote", node.name) });
}

function plot(name, value) {
  const values = (series[name] = [...series[name], value].slice(-SAMPLES));
  const top = Math.max(...values) || 1;
  const points = values.map((one, at) => `${SAMPLES - values.length + at},${98 - (80 * one) / top}`).join(" ");
  const label = (figure) => figure.toLocaleString("en", { maximumFractionDigits: figure < 100 ? 1 : 0 });
  $(`#${name}-now`).textContent = label(value);
  $(`#${name}`).replaceChildren(
    ...["18%", "98%"].map((y) => shape("line", { x1: 0, x2: "100%", y1: y, y2: y })),
    shape("text", { y: 11 }, label(top)),
    shape("svg", { viewBox: `0 0 ${SAMPLES - 1} 100`, preserveAspectRatio: "none" }, shape("polyline", { points })),
  );
}

// Plots the rates since the last reading, and gives a function that adds up any metric.
function showMetrics(text) {
  const sum = (name) => [...text.matchAll(new RegExp(`^lockstep_${name}(?:{.*})? (.*)$`, "gm"))].reduce((all, match) => all + Number(match[1]), 0);
  const now = { time: performance.now() / 1000, commits: sum("commits_total"), reads: sum("reads_total"), waited: sum("commit_wait_seconds_sum") };
  const before = totals ?? now;
  const rise = (name) => Math.max(0, now[name] - before[name]);
  if (totals) {
    plot("commits", rise("commits") / rise("time"));
    plot("reads", rise("reads") / rise("time"));
    plot("wait", rise("commits") && (1000 * rise("waited")) / rise("commits"));
  }
  totals = now;
  $("#clients").textContent = `${sum("clients")} clients, epoch ${sum("epoch")}`;
  return sum;
}

// The log is read from a node, so this runs apart from the rest, and only every few seconds.
async function showNames(databases) {
  const choice = $("#database");
  const chosen = databases.includes(choice.value) ? choice.value : "postgres";
  fill(choice, databases.map((name) => new Option(name, name, false, name === chosen)));
  const due = `${chosen} ${Math.floor(Date.now() / (3 * INTERVAL))}`;
  if (due === shownNames) return;
  shownNames = due;
  const row = (entry) => [entry.position, `${entry.operation} ${entry.kind}`, entry.old_name ? `${entry.old_name} → ${entry.name}` : entry.name];
  const rows = call(`v1/names?last=${ROWS}&database=${encodeURIComponent(chosen)}`).then((entries) => entries.reverse().map(row));
  fillTable($("#names"), await rows.catch((error) => [[error.message]]));
}

async function refresh() {
  const paths = ["v1/nodes", "v1/problems", `v1/events?last=${ROWS}`, "v1/databases", "metrics"];
  const [nodes, problems, events, databases, metrics] = await Promise.all(paths.map((path) => call(path)));
  for (const [name, card] of cards) {
    if (!nodes.some((node) => node.name === name) && cards.delete(name)) card.remove();
  }
  nodes.forEach(showNode);
  fill($("#problems"), problems.map(({ what, fix }) => element("li", element("p", what), element("p", fix))));
  const when = (event) => new Date(event.time).toLocaleString([], { dateStyle: "short", timeStyle: "medium" });
  fillTable($("#events"), events.reverse().map((event) => [when(event), event.message]));
  showNames(databases);
  const active = `${nodes.filter((node) => node.state === "active").length} of ${nodes.length} nodes active`;
  if (!showMetrics(metrics)("writable")) tell(`No writes, ${active}`, "failed");
  else tell(`${problems.length ? "Needs attention" : "All is well"}, ${active}`, problems.length ? "lagging" : "active");
  $("main").hidden = false;
}

async function run() {
  try {
    if (sessionStorage.token) await refresh();
  } catch (error) {
    if (error.status === 401) delete sessionStorage.token;
    tell(error.status === 401 ? "That token is wrong" : "The proxy does not answer: this is how it last stood", "failed");
  }
  $("#login").hidden = Boolean(sessionStorage.token);
  if (!sessionStorage.token) $("main").hidden = true;
  setTimeout(run, sessionStorage.token ? INTERVAL : INTERVAL / 10);
}

$("#no").onclick = () => $("dialog").close();
$("#login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = event.target.token.value.trim();
  event.target.reset();
};
if (location.hash.startsWith("#token=")) {
  sessionStorage.token = decodeURIComponent(location.hash.slice("#token=".length));
  history.replaceState(null, "", location.pathname);
}
run();
