// Fetches the page again and changes only what differs, so that the scroll position, the focus and
// the selection stay. It makes no markup of its own.

const RETRY_MS = 1000;
const TIMEOUT_MS = 12000;
const AGAIN = " This page tries again by itself.";
const { program, refresh } = document.body.dataset;
const byId = (id) => document.getElementById(id);
const isPaused = () => new URLSearchParams(location.search).has("paused");
const keyOf = (node) => `${node.nodeName} ${node.id || node.dataset?.key || ""}`;
const assets = (page) => [...page.querySelectorAll("style, script")].map((it) => it.textContent).join();
let timer, request;

function isSelected(element) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(element, true);
}

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.matches("section") && isSelected(old)) return old.classList.add("held");
  for (const name of old.getAttributeNames()) {
    // The reader opens and closes details.
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  // Children are matched by their key, or else in order. What has gone is removed first, so that
  // the rest need not move.
  const unused = new Map([...old.childNodes].map((it) => [keyOf(it), []]));
  for (const child of old.childNodes) unused.get(keyOf(child)).push(child);
  const pairs = [...fresh.childNodes].map((it) => [unused.get(keyOf(it))?.shift(), it]);
  for (const gone of [...unused.values()].flat()) gone.remove();
  let next = old.firstChild;
  for (const [kept, child] of pairs) {
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? child, next);
    if (kept) patch(kept, child);
  }
}

// `target` is the id of the element that the reader has asked for. While paused, nothing else changes.
function show(page, target) {
  if (assets(page) !== assets(document)) return location.reload();
  const focused = document.activeElement;
  const fresh = page.getElementById(target);
  const section = byId(fresh?.closest("section")?.id);
  if (isPaused() && section) {
    if (byId(target)) patch(byId(target), fresh);
    else patch(section, page.getElementById(section.id));
    const chosen = page.getElementById(section.id).querySelector(".chosen")?.dataset.key;
    for (const row of section.querySelectorAll("tbody tr")) row.classList.toggle("chosen", row.dataset.key === chosen);
    notify("");
  } else {
    patch(document.body, page.body);
    document.title = page.title;
  }
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
  if (!byId(target)) return;
  byId(target).querySelector("form")?.reset();
  byId(target).scrollIntoView({ block: "nearest" });
}

function notify(text) {
  if (isPaused()) text = text.replace(AGAIN, "");
  if (byId("notice").textContent !== text) byId("notice").textContent = text;
  if (text) document.title = text;
}

function stop() {
  clearTimeout(timer);
  request?.abort();
}

function loadIn(delay) {
  if (!isPaused()) timer = setTimeout(() => document.hidden || load(), delay);
}

async function load(target) {
  stop();
  const own = (request = new AbortController());
  const late = setTimeout(() => own.abort("late"), TIMEOUT_MS);
  let problem = `${program} does not answer.${AGAIN}`;
  try {
    const response = await fetch(location.href, { signal: own.signal });
    const text = await response.text();
    // Asking again would fill the audit with refusals.
    if (response.status >= 400 && response.status < 500) return notify(`This page is out of date: ${text}`);
    const page = new DOMParser().parseFromString(text, "text/html");
    const notice = page.getElementById("notice");
    if (response.ok && notice) {
      show(page, target);
      return loadIn(1000 * refresh);
    }
    problem = notice?.textContent || problem;
  } catch {
    if (own.signal.aborted && own.signal.reason !== "late") return;
  } finally {
    clearTimeout(late);
  }
  const time = document.querySelector(".clock time")?.textContent;
  notify(time ? `${problem} What it shows is from ${time}.` : problem);
  loadIn(RETRY_MS);
}

function withPause(url, paused) {
  url.searchParams.delete("paused");
  if (paused) url.search += url.search ? "&paused" : "paused";
  return url;
}

function go(url) {
  history.pushState(null, "", withPause(url, isPaused()));
  getSelection().removeAllRanges();
  load(url.hash.slice(1));
}

addEventListener("click", (event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  const row = getSelection().isCollapsed ? event.target.closest("tbody tr") : null;
  const link = event.target.closest("a") ?? row?.querySelector("a");
  if (!link?.getAttribute("href").startsWith("?")) return;
  event.preventDefault();
  if (link.id !== "pause") {
    link.focus({ preventScroll: true });
    return go(new URL(link.href));
  }
  history.replaceState(null, "", withPause(new URL(location.href), !isPaused()));
  link.textContent = isPaused() ? "Resume" : "Pause";
  if (!isPaused()) return load();
  stop();
  notify(byId("notice").textContent);
});
addEventListener("submit", (event) => {
  event.preventDefault();
  const url = new URL(event.target.action);
  url.search = new URLSearchParams([...new FormData(event.target)].filter(([, value]) => value));
  go(url);
});
addEventListener("popstate", () => load(location.hash.slice(1)));
document.addEventListener("visibilitychange", () => document.hidden || isPaused() || load());
loadIn(byId("notice").textContent ? RETRY_MS : 1000 * refresh);
