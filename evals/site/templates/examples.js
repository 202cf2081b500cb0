// The example browser. Users' text enters the page as text nodes only.
"use strict";

const PAGE = 25;
const FILTERS = ["set", "method", "against", "metric", "show", "search"];
const field = (id) => document.getElementById(id);
const sets = new Map();
let waiting = [];

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// The script of each set calls this.
function receive(number, data) {
  sets.set(String(number), data);
  if (String(number) === field("set").value) open();
}

// The address holds the filters, so that a view can be linked to.
function open() {
  const wanted = new URLSearchParams(location.hash.slice(1));
  const choose = (id, usual) => {
    field(id).value = wanted.get(id) ?? usual;
    if (!field(id).value) field(id).value = usual;
  };
  choose("set", "0");
  const data = sets.get(field("set").value);
  if (!data) {
    field("count").textContent = "Loading…";
    const script = Object.assign(document.createElement("script"), { src: `examples/${field("set").value}.js` });
    script.onerror = () => (field("count").textContent = `${script.getAttribute("src")} is missing from the site.`);
    document.head.append(script);
    return;
  }
  for (const id of ["method", "against"]) field(id).replaceChildren(...data.columns.map((name, at) => new Option(name, at)));
  field("metric").replaceChildren(...data.metrics.map(({ name }) => new Option(name, name)));
  choose("method", Math.min(1, data.columns.length - 1));
  choose("against", 0);
  choose("metric", data.metrics[0]?.name ?? "");
  choose("show", data.columns.length > 1 ? "flipped" : "all");
  choose("search", "");
  filter();
}

function filter() {
  const data = sets.get(field("set").value);
  if (!data) return;
  const metric = data.metrics[field("metric").selectedIndex];
  const [show, search] = [field("show").value, field("search").value.toLowerCase()];
  const found = data.examples.flatMap((example) => {
    const sides = ["against", "method"].map((id) => {
      const answer = example.answers[field(id).value];
      return { name: data.columns[field(id).value], output: answer?.output ?? "", score: answer?.metrics[metric?.name] };
    });
    const text = [example.id, example.parts.join(""), example.target, ...sides.map((side) => side.output)].join("\n");
    if (sides.some((side) => side.score === undefined) || !text.toLowerCase().includes(search)) return [];
    const gain = metric.sign * (sides[1].score - sides[0].score);
    return [{ example, sides, gain, way: gain > 1e-9 ? "better" : gain < -1e-9 ? "worse" : "same" }];
  });
  const count = (way) => found.filter((each) => each.way === way).length;
  waiting = found.filter(({ way }) => show === "all" || show === way || (show === "flipped" && way !== "same"));
  if (show !== "all") waiting.sort((a, b) => Math.abs(b.gain) - Math.abs(a.gain));
  field("count").textContent = `${count("better")} better, ${count("worse")} worse and ${count("same")} unchanged.`;
  field("examples").replaceChildren();
  showMore();
}

function showMore() {
  const cards = waiting.splice(0, PAGE).map(card);
  field("examples").append(...cards);
  for (const prompt of cards.map((each) => each.querySelector(".prompt"))) {
    if (prompt.scrollHeight <= prompt.clientHeight) continue;
    prompt.tabIndex = 0;
    prompt.scrollTop = (prompt.querySelector("mark")?.offsetTop ?? 0) - 40;
  }
  field("more").hidden = !waiting.length;
  return cards;
}

function card({ example, sides, way }) {
  const answer = (name, text) => element("div", "", element("dt", "", name), element("dd", "text", text.trim()));
  const [colour, word] = { better: ["good", "Better"], worse: ["bad", "Worse"], same: ["muted", "Unchanged"] }[way];
  const parts = example.parts.map((part, at) => (at % 2 ? element("mark", "", part) : part));
  const answers = sides.map(({ name, score, output }) => answer(`${name}, scoring ${+score.toPrecision(3)}`, output));
  const made = element(
    "article",
    "",
    element("h2", colour, `${word} · ${example.id}`),
    element("div", "prompt text", ...parts),
    element("dl", "", answer("Wanted", example.target), ...answers),
  );
  made.tabIndex = -1;
  return made;
}

field("filters").addEventListener("input", ({ target }) => {
  const kept = target.id === "set" ? ["set", "show", "search"] : FILTERS;
  history.replaceState(null, "", `#${new URLSearchParams(kept.map((id) => [id, field(id).value]))}`);
  if (target.id === "set") open();
  else filter();
});
field("more").addEventListener("click", () => showMore()[0].focus());
addEventListener("hashchange", open);
open();
