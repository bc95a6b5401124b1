// Steps over time. Each node has as many lanes as it ever had steps at once.

class Timeline {
  static LEFT = 96;
  static AXIS = 24;
  // Later states are drawn over earlier ones, so that one failure shows among thousands.
  static STATES = ["succeeded", "running", "unknown", "cancelled", "failed"];

  constructor(canvas, { hosts, steps, now }, choose) {
    Object.assign(this, { canvas, now: Math.max(now, 1), from: 0, until: Math.max(now, 1) });
    this.arrange(hosts, steps);
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.drag = [event.offsetX, event.offsetX];
    };
    canvas.onpointermove = (event) => {
      const step = this.drag ? null : this.stepAt(event);
      tip(event, ...(step ? [`${step.id} ${step.state} in ${duration(step.ran)}`, step.title] : []));
      if (this.drag) {
        this.drag[1] = event.offsetX;
        this.shade();
      }
    };
    canvas.onpointerup = (event) => {
      const [left, right] = (this.drag ?? [0, 0]).sort((a, b) => a - b);
      this.drag = null;
      this.shade();
      if (right - left > 4) this.zoom(this.timeAt(left), this.timeAt(right));
      else if (this.stepAt(event)) choose(this.stepAt(event));
    };
    canvas.onpointercancel = () => (this.drag = null);
    canvas.onpointerleave = (event) => tip(event);
    canvas.ondblclick = () => this.zoom(0, this.now);
  }

  arrange(hosts, steps) {
    const lanes = hosts.map(() => []);
    for (const step of [...steps].sort((a, b) => a.start - b.start)) {
      for (const { host } of step.parts) {
        const free = lanes[host].find((lane) => lane.at(-1).end <= step.start);
        if (free) free.push(step);
        else lanes[host].push([step]);
      }
    }
    this.lanes = [];
    this.bands = hosts.map((name, host) => {
      const first = this.lanes.length;
      for (const lane of lanes[host].length ? lanes[host] : [[]]) this.lanes.push(lane);
      return { name, first, count: this.lanes.length - first };
    });
    this.pitch = Math.min(22, 440 / Math.max(1, this.lanes.length));
  }

  timeAt(x) {
    return this.from + ((x - Timeline.LEFT) / this.width) * (this.until - this.from);
  }

  xAt(time) {
    const share = (time - this.from) / (this.until - this.from);
    return Timeline.LEFT + Math.min(1, Math.max(0, share)) * this.width;
  }

  stepAt({ offsetX, offsetY }) {
    const [early, late] = [this.timeAt(offsetX - 2), this.timeAt(offsetX + 2)];
    const lane = this.lanes[Math.floor(offsetY / this.pitch)] ?? [];
    const near = lane.filter((step) => step.start <= late && step.end >= early);
    return offsetX < Timeline.LEFT ? null : (near.find((step) => step.state === "failed") ?? near[0]);
  }

  zoom(from, until) {
    this.from = Math.max(0, from);
    this.until = Math.max(this.from + 5, Math.min(this.now, until));
    this.draw();
  }

  // The stretch that is being dragged over.
  shade() {
    const [left, right] = [...(this.drag ?? [0, 0])].sort((a, b) => a - b);
    const stops = `transparent ${left}px, var(--line) 0 ${right}px, transparent 0`;
    this.canvas.style.background = `linear-gradient(90deg, ${stops})`;
  }

  draw(chosen = this.chosen) {
    const { LEFT, AXIS, STATES } = Timeline;
    const height = Math.ceil(this.lanes.length * this.pitch);
    const [pen, width, colour] = prepare(this.canvas, height + AXIS);
    [this.chosen, this.width] = [chosen, width - LEFT - 2];
    this.drawAxes(pen, height, colour);
    const thickness = Math.max(1, Math.round(this.pitch) - (this.pitch > 8 ? 3 : this.pitch > 3 ? 1 : 0));
    const each = (wanted, paint) =>
      this.lanes.forEach((lane, row) => {
        let painted = -1;
        for (const step of lane) {
          if (!wanted(step) || step.end < this.from || step.start > this.until) continue;
          const [left, right] = [this.xAt(step.start), this.xAt(step.end)];
          // Most steps of a long job fall on a pixel that has been painted already.
          if (right <= painted) continue;
          const length = Math.max(2, Math.round(right) - Math.round(left) - (right - left > 4 ? 1 : 0));
          paint(step, Math.round(left), Math.round(row * this.pitch + (this.pitch - thickness) / 2), length);
          painted = left + length - 1;
        }
      });
    for (const state of STATES) {
      const [fill, ink] = [colour(state), colour("card")];
      each((step) => step.state === state, (step, x, y, length) => {
        pen.fillStyle = fill;
        const least = state === "failed" ? 4 : 1;
        pen.fillRect(x, y, Math.max(least, length), Math.max(least, thickness));
        if (thickness >= 13 && length > 30 && pen.measureText(step.title).width < length - 10) {
          Object.assign(pen, { fillStyle: ink, textAlign: "left" });
          pen.fillText(step.title, x + 5, y + thickness / 2 + 1);
        }
      });
    }
    Object.assign(pen, { strokeStyle: colour("ink"), lineWidth: 1.5 });
    if (this.pitch > 4) each((step) => step === chosen, (_, x, y, length) => pen.strokeRect(x, y, length, thickness));
  }

  drawAxes(pen, height, colour) {
    const [line, faint] = [colour("line"), colour("faint")];
    let labelled = -Infinity;
    for (const { name, first, count } of this.bands) {
      const middle = Math.max(7, (first + count / 2) * this.pitch);
      if (middle < labelled + 16) continue;
      labelled = middle;
      Object.assign(pen, { fillStyle: faint, textAlign: "left" });
      pen.fillText(name.length > 13 ? `…${name.slice(-12)}` : name, 0, middle, Timeline.LEFT - 8);
      pen.fillStyle = line;
      if (first > 0) pen.fillRect(0, first * this.pitch - 0.5, Timeline.LEFT + this.width, 1);
    }
    const rough = ((this.until - this.from) * 110) / this.width;
    const units = [[864e5, "d"], [36e5, "h"], [6e4, "min"], [1e3, "s"], [1, "ms"]];
    const [unit, symbol] = units.find(([length]) => rough >= length / 2 || this.from >= length * 100) ?? units[4];
    const power = 10 ** Math.floor(Math.log10(rough / unit));
    const step = [1, 2, 5, 10].map((round) => round * power * unit).find((step) => step >= rough);
    for (let tick = Math.ceil(this.from / step); tick * step <= this.until; tick++) {
      const x = this.xAt(tick * step);
      pen.fillStyle = line;
      pen.fillRect(x - 0.5, 0, 1, height + 4);
      Object.assign(pen, { fillStyle: faint, textAlign: x > this.width + 60 ? "right" : "center" });
      pen.fillText(`${Number(((tick * step) / unit).toPrecision(9))} ${symbol}`, x, height + 15);
    }
  }
}
