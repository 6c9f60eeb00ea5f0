// <ddplab-timeline>: a lane for each rank, which can be zoomed. timeline.py writes its data.
customElements.get("ddplab-timeline") ?? customElements.define("ddplab-timeline", class extends HTMLElement {
  static style = `
    :host { display: block; margin: 8px 0; max-width: 70em; user-select: none;
      color: var(--jp-content-font-color1, inherit); font: 12px / 1.4 var(--jp-content-font-family, sans-serif) }
    .chart { position: relative; display: grid; grid-template-columns: auto minmax(0, 1fr); gap: 4px 10px; align-items: center }
    .chart.faulty { grid-template-columns: auto minmax(0, 1fr) fit-content(30%) }
    .name { grid-column: 1; white-space: pre }
    .lane { position: relative; height: 40px; overflow: hidden; background: #8882; cursor: crosshair; touch-action: pan-y }
    .lane > * { position: absolute; top: 4px; height: 15px; min-width: 3px; box-shadow: -1px 0 #8886 }
    .lane > :is(.communication, .stuck) { top: 21px }
    .lane > .selection { top: 0; height: 100%; background: #388bfd55; pointer-events: none }
    .lane > :hover { outline: 1.5px solid; z-index: 1 }
    .forward { background: #56b4e9 } .step { background: #009e73 } .communication { background: #e69f00 }
    .backward { background: repeating-linear-gradient(135deg, #0072b2 0 5px, #5aa5d0 5px 6px) }
    .stuck { background: repeating-linear-gradient(45deg, #e5484d 0 2px, #e5484d44 2px 6px) }
    .fault { white-space: pre-line; overflow-wrap: anywhere }
    .axis { grid-column: 2; position: relative; height: 18px }
    .axis > * { position: absolute; padding-left: 3px; border-left: 1px solid #888; white-space: pre }
    .row { display: flex; flex-wrap: wrap; gap: 4px 12px; align-items: center; margin-top: 4px }
    .key { display: inline-block; width: 14px; height: 10px; margin-right: 5px }
    .controls { margin-left: auto; white-space: nowrap }
    button { margin-left: 4px; min-width: 26px; border: 1px solid #8888; border-radius: 4px; background: none; color: inherit; font: inherit; cursor: pointer }
    .about { min-height: 2.8em; margin-top: 4px; white-space: pre-wrap; overflow-wrap: anywhere }`;
  static help = "Drag across a lane to zoom in. Point at a bar to see what it is.";

  connectedCallback() {
    if (this.shadowRoot) return;
    const make = (parent, name, text = "", tag = "div") =>
      parent.appendChild(Object.assign(document.createElement(tag), { className: name, textContent: text }));
    const { lanes, labels, last, view, note } = JSON.parse(this.dataset.run);
    const faulty = lanes.some((lane) => lane.fault);
    const whole = last * (faulty ? 1.3 : 1.01);
    let [from, to] = [view[0] ?? 0, view[1] ?? whole];

    const root = this.attachShadow({ mode: "open" });
    make(root, "", this.constructor.style, "style");
    if (note) make(root, "", note);
    const chart = make(root, faulty ? "chart faulty" : "chart");
    const tracks = lanes.map((lane, rank) => {
      make(chart, "name", `rank ${rank}`);
      const track = make(chart, "lane");
      if (lane.fault) make(chart, "fault", `✗\u00a0${lane.fault}`);
      return track;
    });
    const [axis, row] = [make(chart, "axis"), make(root, "row")];
    const about = make(root, "about", this.constructor.help);
    about.setAttribute("role", "status");
    for (const kind of new Set(labels.map(([kind]) => kind))) {
      const entry = make(row, "", "", "span");
      make(entry, `key ${kind}`, "", "span");
      entry.append(kind === "stuck" ? "never finished" : kind);
    }

    const percent = (time) => Math.min(Math.max((100 * (time - from)) / (to - from), 0), 100);
    const place = (element, start, end) =>
      Object.assign(element.style, { left: `${percent(start)}%`, width: `${percent(end) - percent(start)}%` });
    const draw = () => {
      tracks.forEach((track, rank) => {
        track.replaceChildren();
        for (const [start, end, label] of lanes[rank].bars) {
          const [kind, name, ...rest] = labels[label];
          // An asynchronous call that nobody waited for has no known end either.
          const until = end ?? (kind === "communication" ? start : whole);
          if (until < from || start > to) continue;
          const took = end === null ? (kind === "communication" ? "never waited for" : "never finished") : `${(end - start).toFixed(2)} ms`;
          const bar = make(track, kind);
          bar.about = [[`rank ${rank}`, name, rest[0], took].filter(Boolean).join(" · "), ...rest.slice(1)].join("\n");
          place(bar, start, until);
        }
      });
      drawAxis();
    };
    const drawAxis = () => {
      const width = Math.max(axis.clientWidth, 80);
      const rough = ((to - from) * 80) / width; // a label needs 80 pixels
      const power = 10 ** Math.floor(Math.log10(rough));
      const step = power * [1, 2, 5, 10].find((times) => times * power >= rough);
      axis.replaceChildren();
      for (let tick = Math.ceil(from / step); percent(tick * step) < 100 - 5000 / width; tick++) {
        make(axis, "", `${Number((tick * step).toPrecision(10))} ms`).style.left = `${percent(tick * step)}%`;
      }
    };
    const show = (start, length) => {
      length = Math.min(Math.max(length, 0.01), whole);
      from = Math.min(Math.max(start, 0), whole - length);
      to = from + length;
      draw();
    };
    const controls = make(row, "controls");
    for (const [text, name, move, scale] of [
      ["←", "Earlier", -0.5, 1], ["→", "Later", 0.5, 1], ["+", "Zoom in", 0.25, 0.5],
      ["−", "Zoom out", -0.5, 2], ["All", "Show all", 0, Infinity],
    ]) {
      const onclick = () => show(from + move * (to - from), scale * (to - from));
      // To a notebook, Enter and Space are commands.
      const onkeydown = (event) => event.shiftKey || event.stopPropagation();
      Object.assign(make(controls, "", text, "button"), { title: name, ariaLabel: name, onclick, onkeydown });
    }

    for (const track of tracks) {
      let pressed, selection;
      const timeAt = ({ clientX }) => {
        const { left, width } = track.getBoundingClientRect();
        return from + (to - from) * Math.min(Math.max((clientX - left) / width, 0), 1);
      };
      const chosen = (event) => [timeAt(pressed), timeAt(event)].sort((a, b) => a - b);
      track.onpointerover = ({ target }) => target.about && (about.textContent = target.about);
      track.onpointerdown = (event) => {
        if (event.button !== 0) return;
        pressed = event;
        track.setPointerCapture(event.pointerId);
      };
      track.onpointermove = (event) => {
        if (pressed && Math.abs(event.clientX - pressed.clientX) > 4) {
          place((selection ??= make(track, "selection")), ...chosen(event));
        }
      };
      track.onpointerup = track.onpointercancel = (event) => {
        if (selection && event.type === "pointerup") {
          const [start, end] = chosen(event);
          show(start, end - start);
        }
        selection?.remove();
        pressed = selection = undefined;
      };
    }
    new ResizeObserver(drawAxis).observe(axis);
    to > from ? draw() : show(0, whole);
  }
});
