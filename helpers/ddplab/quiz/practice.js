// The practice widget's input and layout. All HTML in the model was escaped by markup.py.

const DRAG_PIXELS = 5;
const SILENCE_MS = 1500;
const FRESH = "ddp-q-fresh";
const RUN_AGAIN = "Run this cell again to go on. Your progress is saved.";

/** An element. `html` and `text` set its content, `onclick` and the like add listeners. */
function make(tag, name, { html, text, ...rest } = {}, ...children) {
  const element = document.createElement(tag);
  if (name) element.className = `ddp-q-${name}`;
  if (html !== undefined) element.innerHTML = html;
  if (text !== undefined) element.textContent = text;
  for (const [key, value] of Object.entries(rest)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value);
  }
  element.append(...children);
  return element;
}

const markOf = (right) => (right === undefined ? "" : right ? "right" : "wrong");
const SIGNS = { right: "✓", wrong: "✗", "": "" };
const sign = (mark) => make("span", "sign", { text: SIGNS[mark], "aria-hidden": "true" });

/** Pointer events, unlike HTML's drag and drop, work with a finger and on Firefox's buttons. */
function draggable(source, targets, drop) {
  let start, ghost, dragged;
  const under = (event) =>
    targets.find((target) => target.contains(document.elementFromPoint(event.clientX, event.clientY)));
  const end = () => {
    ghost?.remove();
    start = ghost = undefined;
    targets.forEach((target) => target.classList.remove("ddp-q-over"));
  };
  source.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    [start, dragged] = [event, false];
    source.setPointerCapture(event.pointerId);
  });
  source.addEventListener("pointermove", (event) => {
    if (!start) return;
    dragged ||= Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) > DRAG_PIXELS;
    if (!dragged) return;
    ghost ??= document.body.appendChild(make("div", "ghost", { text: source.lastChild.textContent }));
    Object.assign(ghost.style, { left: `${event.clientX}px`, top: `${event.clientY}px` });
    targets.forEach((target) => target.classList.toggle("ddp-q-over", target === under(event)));
  });
  source.addEventListener("pointerup", (event) => {
    const target = start && dragged && under(event);
    // A hand that slipped a little within the option meant to click it.
    dragged &&= !source.contains(document.elementFromPoint(event.clientX, event.clientY));
    end();
    if (target) drop(targets.indexOf(target));
  });
  source.addEventListener("pointercancel", end);
  const swallowClick = (event) => {
    if (dragged && event.detail) event.stopImmediatePropagation();
  };
  source.addEventListener("click", swallowClick, { capture: true });
}

/** Code with blanks, and the options that go in them. */
function blanksInput(question, code, ui) {
  let active = 0;
  const fill = (slot, option) => {
    ui.chosen[slot] = option;
    const empty = [slot, ...ui.chosen.keys()].find((other) => ui.chosen[other] === null);
    active = empty ?? slot;
    const text = option === null ? "empty" : question.options[option].text;
    ui.changed(`Blank ${slot + 1}: ${text}`);
  };
  const blanks = [...code.querySelectorAll("[data-blank]")].map((place, slot) => {
    const blank = make("button", "blank", {
      type: "button",
      onfocus: () => ((active = slot), ui.draw()),
      onclick: (event) => {
        active = slot;
        ui.draw();
        if (!event.detail) options[ui.chosen[slot] ?? 0].focus(); // pressed by a key
      },
      onkeydown: (event) => {
        if (["Backspace", "Delete"].includes(event.key)) fill(slot, null);
      },
    });
    place.replaceWith(blank);
    return blank;
  });
  const options = question.options.map(({ letter, text, html }, index) => {
    const option = make(
      "button",
      "option",
      {
        type: "button",
        "aria-label": `Option ${letter}: ${text}`,
        onclick: (event) => {
          fill(active, index);
          if (!event.detail) (ui.chosen.includes(null) ? blanks[active] : ui.submit).focus();
        },
        onkeydown: (event) => {
          const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
          if (!step) return;
          event.preventDefault();
          options.at((index + step) % options.length).focus();
        },
      },
      make("span", "letter", { text: letter }),
      make("span", "text", { html }),
    );
    draggable(option, blanks, (slot) => fill(slot, index));
    return option;
  });
  const help = "Drag an option to a blank, or select a blank and then an option, or type its letter.";
  return {
    element: make(
      "div",
      "",
      {},
      make("div", "options", { role: "group", "aria-label": "Options" }, ...options),
      make("p", "help", { text: `${help} Runs on ${question.cluster}.` }),
    ),
    reset: () => (active = 0),
    /** Letters fill the blanks in turn, and then Enter runs the code. */
    type(option) {
      const [slot, retyping] = [active, !ui.chosen.includes(null)];
      fill(slot, option);
      const full = !ui.chosen.includes(null);
      if (full) active = retyping ? (slot + 1) % blanks.length : 0;
      (full && active === 0 ? ui.submit : blanks[active]).focus();
      ui.draw();
    },
    draw() {
      blanks.forEach((blank, slot) => {
        const option = question.options[ui.chosen[slot]];
        const mark = ui.mark(slot);
        const label = `Blank ${slot + 1} of ${blanks.length}: ${option?.text ?? "empty"}`;
        blank.setAttribute("aria-label", mark ? `${label}, ${mark}` : label);
        blank.setAttribute("aria-current", slot === active);
        Object.assign(blank.dataset, { mark, filled: Boolean(option) });
        const html = option?.html ?? (blanks.length > 1 ? `blank ${slot + 1}` : "blank");
        // Redrawing between a press and its release would swallow the click.
        if (blank.drawn === html + mark) return;
        blank.drawn = html + mark;
        blank.replaceChildren(make("span", "", { html }), sign(mark));
      });
    },
  };
}

function choiceInput(question, ui) {
  const name = `ddp-q-${Math.random()}`; // one cell's output can be shown twice
  const rows = question.options.map(({ letter, html }, index) => {
    const onchange = () => ((ui.chosen[0] = index), ui.changed(""));
    const onkeydown = (event) => event.key === "Enter" && !event.shiftKey && ui.submit.click();
    return make(
      "label",
      "choice",
      {},
      make("input", "", { type: "radio", name, onchange, onkeydown }),
      make("span", "letter", { text: letter }),
      make("span", "text", { html }),
      make("span", "mark"),
    );
  });
  return {
    element: make(
      "div",
      "",
      {},
      make("div", "choices", { role: "radiogroup", "aria-label": "Options" }, ...rows),
      make("p", "help", { text: "Click an option, or type its letter." }),
    ),
    reset() {},
    type(option) {
      rows[option].firstChild.click();
      rows[option].firstChild.focus();
    },
    draw() {
      rows.forEach((row, index) => {
        row.firstChild.checked = ui.chosen[0] === index;
        const mark = (row.dataset.mark = row.firstChild.checked ? ui.mark(0) : "");
        row.lastChild.replaceChildren(sign(mark), mark);
      });
    },
  };
}

/**
 * Send an option's letter to the question, where a notebook would take it for a command. That holds
 * while the question or its cell has the focus, and from running the cell until the reader moves on.
 * Returns a function that stops it.
 */
function catchLetters(root, options, type) {
  const stop = new AbortController();
  const listen = (name, listener) => window.addEventListener(name, listener, { capture: true, signal: stop.signal });
  // Only the question that was shown last is fresh.
  document.querySelector(`.${FRESH}`)?.classList.remove(FRESH);
  root.classList.add(FRESH);
  const moveOn = () => root.classList.remove(FRESH);
  listen("pointerdown", moveOn);
  listen("keydown", (event) => {
    if (event.key === "Shift") return;
    const { target, key, ctrlKey, metaKey, altKey } = event;
    const cell = root.closest(".jp-Cell");
    // Shift+Enter has selected the next cell by the time that the question appears.
    const above = target.matches(".jp-Cell") && target.previousElementSibling?.querySelector(`.${FRESH}`);
    const meant = above ? above === root : root.contains(target) || target === cell;
    const option = options.findIndex(({ letter }) => letter === key?.toUpperCase());
    moveOn();
    if (!meant || option < 0 || ctrlKey || metaKey || altKey || !root.checkVisibility()) return;
    event.preventDefault();
    event.stopImmediatePropagation();
    type(option);
  });
  return () => stop.abort();
}

function disclosure(title, html) {
  return make("details", "more", {}, make("summary", "", { text: title }), make("div", "", { html }));
}

function render({ model, el }) {
  const question = model.get("question");
  const slots = question.blanks || 1;
  let progress, silence;
  let waiting = false;
  let lost = false;
  let trouble = "";

  const send = (message) => {
    if (waiting || progress.busy) return;
    [waiting, trouble] = [true, ""];
    silence = setTimeout(() => {
      if (lost) return kernelLost();
      trouble = "The kernel is busy. Your answer is waiting, and runs as soon as the running cell is done.";
      ui.draw();
    }, SILENCE_MS);
    model.send(message);
    ui.draw();
  };
  const ui = {
    chosen: [],
    mark: (slot) => markOf(ui.chosen[slot] === progress.answer[slot] ? progress.marks[slot] : undefined),
    changed(words) {
      announcer.textContent = words;
      remark.textContent = "";
      ui.draw();
    },
    submit: make("button", "submit", {
      type: "button",
      onclick: () => {
        if (!ui.chosen.includes(null)) send({ action: "submit", answer: ui.chosen });
        else remark.textContent = question.blanks ? "Fill every blank first." : "Choose an option first.";
      },
    }),
    draw() {
      const busy = waiting || progress.busy;
      input.draw();
      ui.submit.textContent = busy ? (trouble ? "Waiting…" : "Running…") : question.blanks ? "Run it" : "Check";
      ui.submit.setAttribute("aria-disabled", busy);
      root.dataset.busy = busy;
      notice.textContent = trouble || progress.notice;
    },
  };

  const code = make("pre", "code", { html: question.code });
  const input = question.blanks ? blanksInput(question, code, ui) : choiceInput(question, ui);
  const pips = make("span", "pips", { "aria-hidden": "true" });
  const status = make("span", "status");
  const notice = make("p", "notice", { role: "alert" });
  const remark = make("span", "remark", { role: "status" });
  const announcer = make("span", "announcer", { role: "status" });
  const result = make("div", "result", { "aria-live": "polite" });
  const solution = make("div", "solution");
  const again = make("button", "again", {
    type: "button",
    onclick: () => {
      input.reset();
      send({ action: progress.undo ? "undo" : "start over" });
    },
  });
  const root = make(
    "section",
    "",
    { class: "ddp-q", tabindex: -1, "aria-label": `Practice question ${question.id}, ${question.difficulty}` },
    make("style", "", { text: `.${question.copy} { display: none }` }),
    make(
      "header",
      "header",
      {},
      make("strong", "", { text: "Practice" }),
      make("span", "difficulty", { text: question.difficulty }),
      make("span", "ungraded", { text: "not graded" }),
      pips,
      status,
    ),
    notice,
    make("div", "prompt", { html: question.prompt }),
    ...(question.code ? [code] : []),
    input.element,
    make("div", "actions", {}, ui.submit, remark, again),
    result,
    solution,
    disclosure("Hint", question.hint),
    disclosure("Common mistakes", question.mistakes),
    announcer,
  );
  // To a notebook, a plain key is a command: "d d" would delete this cell. Shift+Enter may pass.
  root.addEventListener("keydown", (event) => {
    const passes = event.ctrlKey || event.metaKey || (event.shiftKey && event.key === "Enter");
    if (!passes) event.stopPropagation();
  });

  const update = () => {
    const first = !progress;
    progress = model.get("progress");
    clearTimeout(silence);
    [waiting, lost, trouble] = [false, false, ""];
    if (first || !progress.busy) {
      ui.chosen = Array.from({ length: slots }, (_, slot) => progress.answer[slot] ?? null);
      const left = question.attempts - progress.used;
      pips.textContent = progress.solved ? SIGNS.right : "●".repeat(left) + "○".repeat(progress.used);
      status.textContent = progress.status;
      again.textContent = progress.undo ? "Undo start over" : "Start over";
      root.dataset.solved = progress.solved;
      const mark = progress.verdict ? markOf(progress.marks.every(Boolean)) : "";
      result.dataset.mark = mark;
      result.replaceChildren();
      if (mark) {
        result.append(
          make("p", "verdict", {}, sign(mark), progress.verdict),
          make("span", "announcer", { text: `${progress.status}.` }),
          make("div", "", { html: progress.feedback }),
        );
      }
      solution.replaceChildren();
      if (progress.solution) {
        solution.append(disclosure("Worked solution", progress.solution));
        solution.firstChild.open = true;
        solution.firstChild.lastChild.append(
          make("p", "help", { text: "You can still try the other options. That costs nothing." }),
        );
      }
    }
    ui.draw();
  };
  const kernelLost = () => {
    clearTimeout(silence);
    [waiting, lost, trouble] = [false, true, `The kernel was restarted. ${RUN_AGAIN}`];
    progress = { ...progress, busy: false };
    ui.draw();
  };
  model.on("change:progress", update);
  model.on("comm_live_update", kernelLost);
  update();
  el.append(root);
  const releaseLetters = catchLetters(root, question.options, input.type);
  return () => (clearTimeout(silence), releaseLetters());
}

export default { render };
