// Keeps a page current, filters as one types, and opens actions in a dialog. Every page also works without it.

const DEADLINE_MS = 20_000;
/** A preview may wait for Terraform. */
const PREVIEW_DEADLINE_MS = 200_000;
const RETRY_MS = 2000;
const TYPING_MS = 150;
/** Browsers limit how often the history may be written. */
const DRAFT_MS = 500;

/**
 * @param {string} address
 * @param {number} deadline
 * @returns {Promise<{ page: Document, status: number, isSignedOut: boolean }>}
 */
async function load(address, deadline) {
  const response = await fetch(address, { signal: AbortSignal.timeout(deadline) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  return { page, status: response.status, isSignedOut: page.getElementById("sign-in") !== null };
}

/**
 * @param {Node} node
 * @returns {string}
 */
const idOf = (node) => (node instanceof Element && node.getAttribute("id")) || "";

/**
 * Makes `old` look like `fresh` in place, so that focus, scroll, typed text and opened details stay.
 * @param {Node} old
 * @param {Node} fresh
 */
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element && fresh instanceof Element)) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const followsEnd = old.matches(".log") && old.scrollTop + old.clientHeight >= old.scrollHeight - 4;
  morphChildren(old, fresh);
  if (followsEnd) old.scrollTop = old.scrollHeight;
}

/**
 * Children are paired by their ids, and those with none in their order.
 * @param {Element} old
 * @param {Element} fresh
 */
function morphChildren(old, fresh) {
  const unpaired = [...old.childNodes];
  const children = [...fresh.childNodes].map((child) => {
    const index = unpaired.findIndex((other) => other.nodeName === child.nodeName && idOf(other) === idOf(child));
    const [twin] = index < 0 ? [] : unpaired.splice(index, 1);
    if (twin) morph(twin, child);
    return twin ?? child;
  });
  unpaired.forEach((child) => child.remove());
  // Moving an element resets its focus and its scroll, so only the text around it gives way.
  let place = old.firstChild;
  for (const child of children) {
    while (child instanceof Element && child.parentNode === old && place instanceof Text) place = place.nextSibling;
    if (child === place) place = child.nextSibling;
    else old.insertBefore(child, place);
  }
}

/** @param {string} text Empty while all is well. */
function tellConnection(text) {
  const banner = document.getElementById("connection");
  if (banner && banner.textContent !== text) banner.textContent = text;
}

let timer = 0;
let latestRefresh = 0;
let lastHeard = new Date();

/** @param {string} why */
function tellStale(why) {
  tellConnection(`${why} This page is as of ${lastHeard.toLocaleTimeString()}.`);
}

async function refresh() {
  const [own, started] = [++latestRefresh, performance.now()];
  window.clearTimeout(timer);
  if (document.hidden) return;
  const answer = await load(document.body.dataset.source || location.href, DEADLINE_MS).catch(() => null);
  if (own !== latestRefresh) return;
  const [live, fresh] = [document.querySelector("[data-live]"), answer?.page.getElementById("live")];
  let pause = RETRY_MS;
  if (answer?.isSignedOut) {
    tellStale("Your session has ended. Reload to sign in again.");
  } else if (!answer || !fresh) {
    tellStale("The connection to the server is lost. Trying again…");
  } else if (answer.status >= 500) {
    tellStale("The server cannot answer now. Trying again…");
  } else if (answer.status >= 400 && !live?.querySelector("#refusal")) {
    // The refusal would take the place of the very field that can mend it.
    fresh.querySelector("#refusal .hint")?.remove();
    const why = fresh.querySelector("#refusal .problem")?.textContent?.trim() ?? `status ${answer.status}`;
    tellStale(`The server refuses an update: ${why}.`);
  } else if (live?.querySelector("#refusal") && !fresh.querySelector("#refusal")) {
    location.replace(location.href);
  } else {
    const focused = document.activeElement;
    if (live) morphChildren(live, fresh);
    if (focused instanceof HTMLElement && focused !== document.activeElement) focused.focus({ preventScroll: true });
    if (!document.body.dataset.source) document.title = answer.page.title;
    lastHeard = new Date();
    tellConnection("");
    // A page that is slow to make is asked for less often.
    pause = Math.max(1000 * Number(document.body.dataset.seconds), 3 * (performance.now() - started));
  }
  timer = window.setTimeout(refresh, pause);
}

/** @param {HTMLFormElement} form */
function applyFilter(form) {
  const query = new URLSearchParams();
  new FormData(form).forEach((value, name) => value && query.set(name, String(value)));
  history.replaceState(null, "", `${location.pathname}?${query}`.replace(/\?$/, ""));
  latestRefresh += 1;
  window.clearTimeout(timer);
  timer = window.setTimeout(refresh, TYPING_MS);
}

/**
 * @param {HTMLDialogElement} dialog
 * @param {string} address
 */
async function openAction(dialog, address) {
  const waiting = Object.assign(document.createElement("p"), { id: "action-title", className: "waiting" });
  waiting.textContent = "Working out what this would change…";
  dialog.replaceChildren(waiting);
  if (!dialog.open) dialog.showModal();
  const answer = await load(address, PREVIEW_DEADLINE_MS).catch(() => null);
  if (!dialog.open || !waiting.isConnected) return;
  const content = answer?.page.querySelector("#action, #refusal");
  if (content) {
    dialog.replaceChildren(content);
    dialog.querySelector("h1")?.focus();
  } else if (answer) {
    location.assign(address);
  } else {
    waiting.textContent = "The server did not answer, and nothing was done. Close this, and try again.";
  }
}

/**
 * Where the pointer last went down. A selection that is dragged out of a field ends in a click on the dialog.
 * @type {EventTarget | null}
 */
let pressed = null;

/** @param {MouseEvent} event */
function onClick(event) {
  const [dialog, target] = [document.querySelector("dialog"), event.target];
  if (!dialog || !(target instanceof Element) || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const action = target.closest("a[data-action]");
  if (action instanceof HTMLAnchorElement) {
    event.preventDefault();
    void openAction(dialog, action.href);
  } else if ((target === dialog && pressed === dialog) || target.closest("dialog [data-close]")) {
    event.preventDefault();
    dialog.close();
  }
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !(search instanceof HTMLElement) || document.activeElement?.matches("input, textarea")) return;
  event.preventDefault();
  search.focus();
}

/** A link holds its token after the `#`, which is sent to no server and so reaches no log. */
function signInByLink() {
  const [form, given] = [document.forms.namedItem("sign-in"), new URLSearchParams(location.hash.slice(1))];
  if (!form || !given.has("token")) return;
  history.replaceState(null, "", location.pathname + location.search);
  form.querySelectorAll("input").forEach((input) => (input.value = given.get(input.name) ?? input.value));
  form.submit();
}

/** A draft comes back only with the revision that it began from, or it would be saved over a newer one. */
function keepDraft() {
  const [editor, basedOn] = [document.querySelector("#editor textarea"), document.querySelector("#editor [name=basedOn]")];
  if (!(editor instanceof HTMLTextAreaElement && basedOn instanceof HTMLInputElement)) return;
  /** @type {{ text: string, basedOn: string } | undefined} */
  const draft = history.state?.draft;
  if (draft) {
    editor.value = draft.text;
    basedOn.value = draft.basedOn;
    document.body.dataset.source = `${location.pathname}?${new URLSearchParams({ basedOn: draft.basedOn })}`;
  }
  let pending = 0;
  const save = () => {
    window.clearTimeout(pending);
    history.replaceState({ draft: { text: editor.value, basedOn: basedOn.value } }, "");
  };
  editor.addEventListener("change", save);
  editor.addEventListener("input", () => {
    window.clearTimeout(pending);
    pending = window.setTimeout(save, DRAFT_MS);
  });
}

function selectFaultyLine() {
  const editor = document.querySelector("textarea[data-line]");
  if (!(editor instanceof HTMLTextAreaElement)) return;
  const lines = editor.value.split("\n");
  const before = lines.slice(0, Number(editor.dataset.line));
  const end = before.join("\n").length;
  editor.setSelectionRange(end - (before.at(-1)?.length ?? 0), end);
  editor.scrollTop = (editor.scrollHeight * (before.length - 4)) / lines.length;
  editor.focus({ preventScroll: true });
}

function start() {
  const address = new URL(location.href);
  if (address.searchParams.has("done")) {
    address.searchParams.delete("done");
    history.replaceState(null, "", address);
  }
  document.querySelectorAll(".log").forEach((log) => (log.scrollTop = log.scrollHeight));
  keepDraft();
  selectFaultyLine();
  document.addEventListener("pointerdown", ({ target }) => (pressed = target));
  document.addEventListener("click", onClick);
  document.addEventListener("keydown", onKey);
  document.addEventListener("input", ({ target }) => {
    const form = target instanceof Element && target.closest("form[data-filter]");
    if (form instanceof HTMLFormElement) applyFilter(form);
  });
  document.addEventListener("visibilitychange", refresh);
  timer = window.setTimeout(refresh, 1000 * Number(document.body.dataset.seconds));
}

signInByLink();
window.addEventListener("hashchange", signInByLink);
if (document.body.dataset.seconds) start();
