// Elements and charts. Text only ever becomes a text node, since names come from users' code.
//
// A `view` is {frames, from, to}: the history, and the time range to draw, in milliseconds.

const WIDTH = 1000;
const HEIGHT = 100;

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child != null));
  return node;
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function chart(label, ...shapes) {
  const box = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" };
  return shape("svg", { ...box, role: "img", "aria-label": label }, ...shapes.flat());
}

function x(view, time) {
  return Math.max(0, (WIDTH * (time - view.from)) / (view.to - view.from));
}

function y(value, top) {
  return HEIGHT - 2 - ((HEIGHT - 4) * value) / top;
}

// Draws a line, with gaps where `valueOf` returns null.
export function lines(view, valueOf, { colour, top, isFilled }) {
  const runs = [[]];
  top ??= Math.max(1e-9, ...view.frames.map((frame) => valueOf(frame) ?? 0));
  for (const frame of view.frames) {
    const value = valueOf(frame);
    const run = runs.at(-1);
    if (value == null) {
      if (run.length) runs.push([]);
      continue;
    }
    // The server merges equal samples into one long frame, so draw such a frame flat.
    if (!run.length || frame.to - frame.from > 3000) run.push([x(view, frame.from), y(value, top)]);
    run.push([x(view, frame.to), y(value, top)]);
  }
  return runs.filter((run) => run.length).flatMap((run) => {
    const line = shape("polyline", { points: run.join(" "), stroke: colour });
    const outline = [[run[0][0], HEIGHT], ...run, [run.at(-1)[0], HEIGHT]].join(" ");
    return isFilled ? [shape("polygon", { points: outline, fill: colour, opacity: 0.2 }), line] : line;
  });
}

// Draws a stacked chart. `partsOf` gives a frame's [name, amount] pairs, from the bottom.
export function bands(view, partsOf, { top, colourOf, describe }) {
  const open = new Map();
  const all = [];
  for (const frame of view.frames) {
    let base = 0;
    for (const [name, amount] of partsOf(frame)) {
      const band = open.get(name);
      if (band?.to === frame.from && band.base === base && band.amount === amount) {
        band.to = frame.to;
      } else {
        all.push({ name, amount, base, from: frame.from, to: frame.to });
        open.set(name, all.at(-1));
      }
      base += amount;
    }
  }
  return all.map(({ name, amount, base, from, to }) => {
    const horizontal = { x: x(view, from), width: x(view, to) - x(view, from) };
    const vertical = { y: HEIGHT * (1 - (base + amount) / top), height: (HEIGHT * amount) / top };
    const title = shape("title", {}, `${name}: ${describe(amount)}`);
    return shape("rect", { ...horizontal, ...vertical, fill: colourOf(name) }, title);
  });
}

export function axis(view) {
  const marks = [0, 0.25, 0.5, 0.75, 1].map((part) => view.from + part * (view.to - view.from));
  return element("div", "axis", ...marks.map((time) => element("span", "", clock(time))));
}

export function clock(time) {
  return new Date(time).toLocaleTimeString([], { hourCycle: "h23" });
}

export function swatch(colour) {
  const node = element("i", "swatch");
  node.style.background = colour;
  return node;
}
