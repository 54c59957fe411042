// Signs in, draws the bar, and shows the page that the address names.

import { get, session } from "./api.js";
import { causesPage } from "./causes.js";
import { keepUnsettledInSight } from "./command.js";
import { button, empty, fill, h, heading } from "./dom.js";
import { inboxPage } from "./inbox.js";
import { runPage } from "./run.js";
import { runsPage } from "./runs.js";
import { signInPage, takeCredential } from "./signin.js";
import { startPage } from "./start.js";
import { usagePage } from "./usage.js";
import { versionsPage } from "./versions.js";

const SECTIONS = {
  inbox: ["Inbox", inboxPage],
  runs: ["Runs", runsPage],
  blocked: ["Blocked", causesPage],
  usage: ["Usage", usagePage],
  versions: ["Versions", versionsPage],
};
const PAGES = { ...SECTIONS, start: ["Start a run", startPage] };
const bar = document.getElementById("bar");
const main = document.getElementById("page");
let leaving = new AbortController();

function leave() {
  leaving.abort();
  leaving = new AbortController();
  document.querySelector("dialog")?.close();
  return leaving.signal;
}

function show(content) {
  fill(main, content);
  [main.ariaBusy, main.inert] = [null, false];
  keepUnsettledInSight();
}

function signOut(why) {
  session.token = session.me = null;
  askToSignIn(why);
}

async function askToSignIn(why) {
  leave();
  bar.hidden = true;
  document.title = "Sign in · Perdure";
  show(await signInPage(route, why));
  main.querySelector("input, button").focus();
}

function drawBar(current) {
  const links = Object.entries(SECTIONS).map(([name, [title]]) =>
    h(
      "a",
      { href: `#/${name}`, "aria-current": name === current && "page", "data-key": name },
      title,
    ),
  );
  const { name, roles } = session.me;
  bar.hidden = false;
  fill(
    bar,
    button(".skip", "Skip to the content", () => main.focus()),
    h(
      "a.brand",
      { href: "#/inbox", "aria-label": "Perdure" },
      h("img", { src: "console/icon.svg", alt: "" }),
      h("span", "Perdure"),
    ),
    h("nav", { "aria-label": "Sections" }, links),
    h("span.who", { title: `May ${roles.join(", ")}` }, name),
    button(".link", "Sign out", () => signOut()),
  );
}

async function route() {
  const signal = leave();
  try {
    await takeCredential();
    if (!session.token) return askToSignIn();
    session.me ??= await get("me");
  } catch (error) {
    return error.status === 401 || error.status === 403
      ? signOut(error.message)
      : askToSignIn(error.message);
  }
  const [path, search] = location.hash.slice(2).split("?");
  const [first, id] = path.split("/");
  const section = Object.hasOwn(PAGES, first) ? first : "inbox";
  const [title, page] = PAGES[section];
  drawBar(section);
  [main.ariaBusy, main.inert] = ["true", true];
  let content;
  try {
    const run = section === "runs" && id && decodeURIComponent(id);
    document.title = `${run || title} · Perdure`;
    content = await (run ? runPage(run, signal) : page(new URLSearchParams(search), signal));
  } catch (error) {
    content = [
      heading("This page cannot be shown"),
      empty(error.status === 404 ? "It is not there" : "Something went wrong", error.message),
      h(".more", button("", "Try again", route)),
    ];
  }
  if (signal.aborted) return;
  show(content);
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
}

addEventListener("hashchange", route);
addEventListener("expired", (event) => signOut(event.detail.message));
// Another tab has signed out, or in as someone else: the name in the bar must be the one that acts.
addEventListener("storage", () => {
  session.me = null;
  route();
});
route();
