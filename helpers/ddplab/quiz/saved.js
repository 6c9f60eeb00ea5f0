// <ddplab-saved>: the state in a saved copy of a question. The notebook may have been saved before
// the last answer, or have missed it after a reload, so this reads the progress file.
customElements.get("ddplab-saved") ?? customElements.define("ddplab-saved", class extends HTMLElement {
  connectedCallback() {
    // JupyterLab turns the relative link into the file's address, a moment after showing it.
    const file = this.querySelector("a[hidden]");
    const read = () => this.read(file.href).catch(() => {}); // without the file, the copy stands
    new MutationObserver(read).observe(file, { attributeFilter: ["href"] });
    read();
  }

  async read(address) {
    const copy = this.querySelector(".ddp-q-static");
    if (!address.includes("/files/") || !copy.checkVisibility()) return;
    const { sections } = await (await fetch(address, { cache: "no-store" })).json();
    const { solved = false, attempts = 0, answer = [] } = sections.questions?.[this.dataset.id] ?? {};
    const { shown, statuses } = JSON.parse(this.dataset.state);
    if (JSON.stringify([solved, attempts, answer ?? []]) === JSON.stringify(shown)) return;
    copy.querySelector(".ddp-q-saved-status").textContent = statuses[Number(solved)][attempts];
    copy.querySelectorAll(".ddp-q-saved-blank").forEach((blank, slot) => (blank.textContent = answer?.[slot] ?? "______"));
    copy.querySelector(".ddp-q-saved-result").textContent = answer?.length ? `Your last answer: ${answer.join(", ")}` : "";
  }
});
