// The practice widget on a page with no kernel. questions.py marked and ran every answer, so all
// that is left here is to count attempts, as ddplab/quiz/attempts.py does, and to remember them.
(async () => {
  const places = document.querySelectorAll(".ddp-practice");
  if (!places.length) return;
  const { default: widget } = await import(`data:text/javascript,${encodeURIComponent(PRACTICE_MODULE)}`);
  const NEW = { solved: false, tried: [], answer: null };
  const UNSAVED = "This browser doesn't let the page save your progress, so it lasts until you leave.";

  /** What practice.js expects of a kernel's widget. Answers are kept by their options' texts. */
  function modelOf(name, { question, unanswered, answers, statuses, solution }) {
    const key = `ddplab-practice/${name}`;
    const texts = question.options.map(({ text }) => text);
    const finished = ({ solved, tried }) => solved || tried.length >= question.attempts;
    let state = NEW;
    let forgotten, changed;
    let notice = "";

    const read = () => {
      if (notice) return;
      try {
        const { solved, tried, answer } = JSON.parse(localStorage.getItem(key));
        state = { solved: solved === true, tried: tried.slice(0, question.attempts).map(String), answer: answer.map(String) };
      } catch {
        state = NEW; // nothing is saved, or it is damaged
      }
    };
    const write = (next) => {
      state = next;
      try {
        if (state === NEW) localStorage.removeItem(key);
        else localStorage.setItem(key, JSON.stringify(state));
      } catch {
        notice = UNSAVED;
      }
    };
    const after = (indices) => {
      const answer = indices.map((index) => texts[index]);
      const [attempt, right] = [JSON.stringify(answer), answers[indices].marks.every(Boolean)];
      if (finished(state) || (state.tried.includes(attempt) && !right)) return { ...state, answer };
      return { solved: right, tried: [...state.tried, attempt], answer };
    };
    const progress = () => ({
      ...(answers[state.answer?.map((text) => texts.indexOf(text))] ?? unanswered),
      status: statuses[Number(state.solved)][state.tried.length],
      solved: state.solved,
      used: state.tried.length,
      solution: finished(state) ? solution : "",
      undo: Boolean(forgotten),
      busy: false,
      notice,
    });

    read();
    return {
      get: (field) => (field === "question" ? { ...question, copy: "ddp-q-static" } : progress()),
      on: (event, listener) => event === "change:progress" && (changed = listener),
      send({ action, answer }) {
        read(); // the page may be open in another tab too
        const before = state;
        write(action === "submit" ? after(answer) : action === "undo" ? forgotten : NEW);
        forgotten = action === "start over" && before !== NEW ? before : undefined;
        changed();
      },
    };
  }

  for (const place of places) {
    const data = JSON.parse(place.querySelector("script").textContent);
    widget.render({ model: modelOf(place.dataset.name, data), el: place });
  }
})();
