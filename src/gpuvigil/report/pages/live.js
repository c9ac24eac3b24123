// Keeps a page up to date, and applies its filters at once. The pages also work without it.
const seconds = Number(document.currentScript.dataset.seconds);
const form = document.querySelector("form");
const old = document.getElementById("old");
let requests = 0, timer;

// Replaces a part of the page. The focus and the open details stay.
function replace(part, fresh) {
  if (part.innerHTML === fresh.innerHTML) return;
  const key = (it) => `${it.closest("section, figure")?.id} ${it.getAttribute("href") ?? ""} ${it.matches("a") ? "" : it.textContent}`;
  const keyed = (root) => {
    const seen = {};
    return [...root.querySelectorAll("a, summary")].map((it) => [`${key(it)} ${(seen[key(it)] = (seen[key(it)] ?? 0) + 1)}`, it]);
  };
  const before = new Map(keyed(part)), focused = document.activeElement;
  part.replaceChildren(...fresh.childNodes);
  for (const [name, it] of keyed(part)) {
    if (it.matches("summary") && before.get(name)?.parentElement.open) it.parentElement.open = true;
    if (before.get(name) === focused) it.focus({ preventScroll: true });
  }
}

async function load(isAsked) {
  const request = ++requests;
  clearTimeout(timer);
  try {
    const url = location.origin + location.pathname + location.search;
    const response = await fetch(url, { cache: "no-store", signal: AbortSignal.timeout(30000) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (request !== requests) return;
    old.hidden = response.ok;
    if (response.ok) {
      document.title = page.title;
      replace(document.querySelector("header"), page.querySelector("header"));
      // Someone may be copying a command.
      if (isAsked || getSelection().isCollapsed) replace(document.querySelector("main"), page.querySelector("main"));
      for (const list of form?.querySelectorAll("select") ?? []) {
        const fresh = page.querySelector(`select[name=${list.name}]`);
        if (!fresh || list === document.activeElement) continue;
        // Moving the options changes which one is selected.
        const chosen = list.value;
        list.replaceChildren(...fresh.childNodes);
        list.value = chosen;
      }
    }
  } catch {
    if (request !== requests) return;
    old.hidden = false;
  }
  timer = setTimeout(load, 1000 * seconds);
}

form?.addEventListener("input", () => {
  const given = [...new FormData(form)].filter(([, value]) => value);
  history.replaceState(null, "", `${location.pathname}?${new URLSearchParams(given)}`);
  requests++;
  clearTimeout(timer);
  timer = setTimeout(load, 200, true);
});
addEventListener("keydown", (event) => {
  const search = form?.querySelector("[type=search]");
  if (event.key === "/" && search && event.target !== search) {
    event.preventDefault();
    search.focus();
  }
});
timer = setTimeout(load, 1000 * seconds);
