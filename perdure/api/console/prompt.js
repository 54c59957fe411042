// The dialog that shows the request that a model got.

import { get, runPath } from "./api.js";
import { bubble } from "./conversation.js";
import { openDialog } from "./dialog.js";
import { h, listed, notice, withCode } from "./dom.js";
import { fields } from "./values.js";

function origin({ source, matches, differs }) {
  if (source === "recorded") return h("p.muted", "This is the request as it was recorded.");
  if (matches) return h("p.muted", "It was rebuilt from the API's code, and matches the record.");
  return matches === null
    ? notice(
        "waiting",
        "It was rebuilt from the API's code. This run has no record to check it by.",
      )
    : notice(
        "failed",
        `This is not what the model got. The API's code differs in its ${listed(differs)}.`,
      );
}

export async function showPrompt(id, at) {
  const dialog = openDialog("The request to the model", { wide: true });
  dialog.show(h("p.muted", "Reading it…"));
  try {
    const prompt = await get(runPath(id, "prompt"), { at });
    const { node, step, model, settings, instructions, messages, tools, output } = prompt;
    const about = Object.entries({ node, step, model, ...settings, instructions, output });
    dialog.show([
      origin(prompt),
      fields(Object.fromEntries(about.filter(([, value]) => value !== null))),
      h("ol.messages", messages.map(bubble)),
      tools.length > 0 && fields({ tools }),
      prompt.lacks_mcp_tools && h("p.muted", "The tools of its MCP servers are left out."),
    ]);
  } catch (error) {
    dialog.show(notice("failed", withCode(error.message)));
  }
}
