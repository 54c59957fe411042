// The blocked runs, grouped by cause. A group can be resumed.

import { get, post, query, session } from "./api.js";
import { openDialog } from "./dialog.js";
import {
  button,
  count,
  empty,
  h,
  heading,
  notice,
  region,
  runLink,
  toast,
  withCode,
} from "./dom.js";
import { keepFresh } from "./fresh.js";
import { when } from "./time.js";

const [EVERY_MS, BATCH, MOST, NAMED] = [10_000, 20, 1_000, 20];
// No command for many runs settles a doubt.
const FOR_A_PERSON = ["in_doubt", "kept"];

const isTaken = ({ outcome }) => outcome === "accepted" || outcome === "pending";

function passedOver(verdicts) {
  const others = verdicts.filter((each) => !isTaken(each));
  const line = ({ id, reason }) => h("li", h("span", runLink(id), " ", withCode(reason ?? "")));
  return (
    others.length > 0 && [
      h("p", `Passed over: ${count(others.length, "run")}.`),
      h("ul.ledger", others.slice(0, NAMED).map(line)),
    ]
  );
}

/** Only the runs of the dry run get the command, and each only if it still has that cause. */
async function resumeGroup(cause, changed) {
  const group = { all: true, cause: cause.id };
  const dialog = openDialog(`Resume the runs blocked at ${cause.node ?? cause.strategy}?`);
  dialog.show(h("p.muted", "Looking at each run…"));
  let preview;
  try {
    preview = (await post("resume", { ...group, dry_run: true, limit: MOST })).answer;
  } catch (error) {
    return dialog.show(notice("failed", `${error.message} Nothing was sent.`));
  }
  const ids = preview.runs.filter(isTaken).map(({ id }) => id);
  const verdicts = [];

  async function send() {
    const progress = h("progress", { max: ids.length, "aria-label": "Runs done" });
    dialog.show([h("p", "Resuming, ten a second. Closing this stops it."), progress]);
    let trouble;
    while (dialog.element.open && verdicts.length < ids.length && !trouble) {
      progress.value = verdicts.length;
      const batch = ids.slice(verdicts.length, verdicts.length + BATCH);
      await post("resume", { ...group, ids: batch }).then(
        ({ answer }) => verdicts.push(...answer.runs),
        (error) => (trouble = `${error.message} Up to ${batch.length} more may have had it.`),
      );
    }
    const taken = count(verdicts.filter(isTaken).length, "run");
    dialog.show([
      notice("completed", `${taken} took the command. Any that fails again is listed here again.`),
      trouble && notice("failed", trouble),
      passedOver(verdicts),
    ]);
    if (!dialog.element.open) toast(`Stopped. ${taken} took the command.`, "waiting");
    changed();
  }

  dialog.show(
    [
      h("p", h("code", cause.summary)),
      cause.kind === "held"
        ? notice(
            "blocked",
            `${count(ids.length, "run")} would go on, and let stand what a reset or a new route left behind. Read a run's page first.`,
          )
        : h("p", `${count(ids.length, "run")} would try again. Mend the cause first.`),
      preview.remaining.length > 0 &&
        h("p.muted", `${preview.remaining.length} more are left for another round.`),
      passedOver(preview.runs),
    ],
    ids.length > 0 && button(".primary", `Resume ${count(ids.length, "run")}`, send),
  );
}

function group(cause, changed) {
  const { id, strategy, node, summary, runs, kind, retrying } = cause;
  const byHand = FOR_A_PERSON.includes(kind);
  return h(
    "article.panel.cause",
    h("h2", `${count(runs, "run")} of ${strategy}`, node && [" at ", h("code", node)]),
    h("p.text", withCode(summary)),
    h(
      "p.meta",
      h("span", "oldest: ", runLink(cause.example), ", started ", when(cause.started_at)),
      retrying > 0 && h("span", `${retrying} of them keep trying by themselves`),
    ),
    h(
      ".actions",
      byHand && h("p.muted", "Each needs a person to look it up, and to resolve it."),
      h("a.button", { href: `#/runs${query({ cause: id })}` }, "List them"),
      session.may("operate") &&
        !byHand &&
        button(".primary", "Resume them…", () => resumeGroup(cause, changed)),
    ),
  );
}

export async function causesPage(_, signal) {
  const groups = region(".stack", (causes) =>
    causes.length
      ? causes.map((cause) => group(cause, fresh.again))
      : empty("No run is blocked", "Blocked runs appear here by themselves."),
  );
  const read = async () => groups.update((await get("causes", {}, signal)).causes);
  const fresh = keepFresh(read, { everyMs: EVERY_MS, signal });
  await fresh.first;
  const about = h("p.muted", "Blocked runs, by strategy, node and kind of error.");
  return h(".narrow", heading("Blocked", about), fresh.element, groups.element);
}
