// Figures in words, and elements with text in them. No text is ever parsed as HTML.
"use strict";

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");
const figure = (value) => String(Number(value.toPrecision(value < 1000 ? 3 : 4)));

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function duration(ms) {
  const units = [[864e5, "d"], [36e5, "h"], [6e4, "min"], [1e3, "s"]];
  const [length, unit] = units.find(([length]) => ms >= length * (length > 1e3 ? 2 : 1)) ?? [1, "ms"];
  return `${figure(ms / length)} ${unit}`;
}

function size(bytes) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${figure(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

function bar(share) {
  const filled = element("i", "");
  filled.style.width = `${Math.min(1, share) * 100}%`;
  return element("span", `bar ${share > 0.9 ? "failed" : "series-0"}`, filled);
}

// Shows lines beside the pointer, or with none hides them.
function tip(event, ...lines) {
  const box = byId("tip");
  box.replaceChildren(...lines.map((line) => element("div", "", line)));
  box.hidden = lines.length === 0;
  box.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - box.offsetWidth - 24))}px`;
  box.style.top = `${event.clientY + 16}px`;
}

// Clears a canvas at the screen's resolution. Gives its pen, its width and the page's colours.
function prepare(canvas, height) {
  const [width, style] = [canvas.clientWidth, getComputedStyle(canvas)];
  canvas.style.height = `${height}px`;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: `12px ${style.fontFamily}`, textBaseline: "middle" });
  return [pen, width, (name) => style.getPropertyValue(`--${name}`)];
}
