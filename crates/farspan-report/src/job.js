// Reads the steps that `steps.rs` wrote, lists them, and shows the chosen one.

function readSteps() {
  const data = JSON.parse(byId("data").textContent);
  data.steps = data.steps.map(([id, state, title, detail, queued, start, ended, parts, traffic], number) => {
    parts = parts.map(([host, first, ranks, budget, peak]) => ({ host, first, ranks, budget, peak }));
    const end = ended ?? data.now;
    const share = parts.reduce((most, { peak, budget }) => Math.max(most, peak ? peak / budget : 0), 0);
    start ??= end;
    const [waited, ran] = [Math.max(0, start - queued), end - start];
    return { id: data.prefix + id, number, state, title, detail, start, end, parts, traffic, share, waited, ran };
  });
  return data;
}

const ranksFrom = (first, ranks) => (ranks > 1 ? `${first}–${first + ranks - 1}` : `${first}`);
const stateOf = (step) => element("span", `state ${step.state}`, step.state);

function showPlaces(step, hosts) {
  const rows = new DocumentFragment();
  for (const { host, first, ranks, budget, peak } of step.parts) {
    const cells = [ranks ? ranksFrom(first, ranks) : "-", peak ? size(peak) : "-", budget ? size(budget) : "-"];
    const figures = cells.map((cell) => element("td", "number", cell));
    const meter = element("td", "wide", peak ? bar(peak / budget) : "");
    rows.append(element("tr", "", element("td", "number", hosts[host]), ...figures, meter));
  }
  byId("places").querySelector("tbody").replaceChildren(rows);
}

function showTraffic({ traffic, parts }) {
  const canvas = byId("traffic");
  canvas.hidden = !traffic;
  if (!traffic) {
    byId("talk").textContent = "Not counted. Programs on Farspan's runtime count it under FARSPAN_STATS=1.";
    return;
  }
  const { group, sent } = traffic;
  const ranks = sent.reduce((most, [from, to]) => Math.max(most, from + 1, to + 1), parts.reduce((sum, part) => sum + part.ranks, 0));
  const most = sent.reduce((most, cell) => Math.max(most, cell[3]), 1);
  byId("talk").textContent = `Rows start operations on columns. The strongest square is ${size(most)}.`;
  const [side, margin] = [Math.ceil(ranks / group), 44];
  const pitch = Math.min(40, Math.min(260, canvas.clientWidth - margin) / side);
  const [pen, , colour] = prepare(canvas, side * pitch + 20);
  const square = pitch - (pitch > 8 ? 2 : 0);
  const paint = (row, column) => pen.fillRect(margin + column * pitch, 20 + row * pitch, square, square);
  const every = Math.ceil((10 + 7 * String(ranks).length) / pitch);
  for (let row = 0; row < side; row++) {
    pen.fillStyle = colour("page");
    for (let column = 0; column < side; column++) paint(row, column);
    if (row % every) continue;
    Object.assign(pen, { fillStyle: colour("faint"), textAlign: "right" });
    pen.fillText(row * group, margin - 6, 20 + row * pitch + square / 2);
    pen.textAlign = "center";
    pen.fillText(row * group, margin + row * pitch + square / 2, 9);
  }
  pen.fillStyle = colour("running");
  for (const [from, to, , bytes] of sent) {
    pen.globalAlpha = 0.12 + 0.88 * Math.sqrt(bytes / most);
    paint(from / group, to / group);
  }
  canvas.onpointerleave = (event) => tip(event);
  canvas.onpointermove = (event) => {
    const [row, column] = [event.offsetY - 20, event.offsetX - margin].map((at) => Math.floor(at / pitch) * group);
    const cell = sent.find(([from, to]) => from === row && to === column);
    const who = (first) => ranksFrom(first, Math.min(group, ranks - first));
    tip(event, ...(cell ? [`rank ${who(row)} to ${who(column)}`, `${size(cell[3])} in ${count(cell[2])} operations`] : []));
  };
}

// One page of steps at a time, so that the length of the job does not matter.
function listSteps({ steps, hosts }, choose) {
  const PAGE = 12;
  const nodes = ({ parts }) => (parts.length > 1 ? `${count(parts.length)} nodes` : (hosts[parts[0]?.host] ?? "-"));
  const text = (step) => [step.id, step.state, step.title, step.detail, ...step.parts.map((part) => hosts[part.host])];
  // What each column sorts by. Figures start with the largest.
  const keys = [(s) => s.number, (s) => s.state, (s) => s.title, nodes, (s) => -s.waited, (s) => -s.ran, (s) => -s.share];
  let [found, first, column, direction] = [steps, 0, 0, 1];
  const row = (step) => {
    const id = element("td", "number", element("button", "link", step.id));
    const times = [duration(step.waited), step.parts.length ? duration(step.ran) : "-"];
    const figures = [nodes(step), ...times].map((cell) => element("td", "number", cell));
    const command = element("td", "half", element("code", "", step.title), element("div", "note", step.detail));
    const meter = element("td", "meter", step.share ? bar(step.share) : "");
    meter.title = `${figure(step.share * 100)}% of the budget`;
    const made = element("tr", "", id, element("td", "", stateOf(step)), command, ...figures, meter);
    return Object.assign(made, { onclick: () => choose(step, true) });
  };
  const show = (from) => {
    first = from;
    const last = Math.min(found.length, first + PAGE);
    byId("list").querySelector("tbody").replaceChildren(...found.slice(first, last).map(row));
    byId("shown").textContent = last ? `${count(first + 1)}–${count(last)} of ${count(found.length)}` : "none";
    [byId("earlier").disabled, byId("later").disabled] = [first === 0, last === found.length];
  };
  const search = () => {
    const words = byId("filter").value.toLowerCase().split(" ").filter(Boolean);
    const has = (step) => (word) => (step.text ??= text(step).join(" ").toLowerCase()).includes(word);
    const key = keys[column];
    found = steps.filter((step) => words.every(has(step)));
    found.sort((a, b) => direction * (key(a) < key(b) ? -1 : key(a) > key(b) ? 1 : 0));
    show(0);
  };
  byId("list").querySelectorAll("th").forEach((heading, number) => {
    heading.replaceChildren(element("button", "link", heading.textContent));
    heading.onclick = () => {
      [column, direction] = [number, column === number ? -direction : 1];
      search();
    };
  });
  byId("filter").oninput = search;
  byId("earlier").onclick = () => show(first - PAGE);
  byId("later").onclick = () => show(first + PAGE);
  show(0);
}

function explore(data) {
  const choose = (step, reveal) => {
    const heading = element("h2", "", `Step ${step.id}`);
    byId("chosen").replaceChildren(heading, stateOf(step), element("code", "", step.title));
    showPlaces(step, data.hosts);
    showTraffic(step);
    timeline.draw(step);
    if (reveal) byId("chosen").scrollIntoView({ block: "nearest" });
  };
  const timeline = new Timeline(byId("timeline"), data, choose);
  listSteps(data, choose);
  choose(data.steps[data.chosen]);
  onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => choose(timeline.chosen);
}

for (const time of document.querySelectorAll("time")) {
  time.textContent = new Date(Number(time.dataset.at)).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
}
if (byId("data")) explore(readSteps());
