// Signing in: by a link, by a pasted token, or at an OIDC issuer with a code and PKCE.

import { get, post, random, session } from "./api.js";
import { button, h, notice } from "./dom.js";

const PENDING = "perdure.sign-in";
const here = () => location.origin + location.pathname;

function adopt(token) {
  if (!/^[!-~]+$/.test(token)) throw new Error("That is not a token.");
  session.token = token;
  session.me = null;
}

/** Takes a token or an issuer's answer out of the address, so that history does not keep it. */
export async function takeCredential() {
  const answer = new URLSearchParams(location.search);
  if (location.hash.startsWith("#token=")) {
    const token = decodeURIComponent(location.hash.slice("#token=".length));
    history.replaceState(null, "", `${here()}#/inbox`);
    adopt(token);
  } else if (answer.has("state")) {
    const pending = JSON.parse(sessionStorage.getItem(PENDING));
    sessionStorage.removeItem(PENDING);
    history.replaceState(null, "", here() + (pending?.hash ?? ""));
    if (pending?.state !== answer.get("state"))
      throw new Error("That sign-in did not begin here. Try again.");
    if (!answer.has("code"))
      throw new Error(`The issuer refused the sign-in: ${answer.get("error")}.`);
    const code = { code: answer.get("code"), verifier: pending.verifier, redirect_uri: here() };
    adopt((await post("sign-in", code)).answer.token);
  }
}

async function goToIssuer({ authorization_endpoint: endpoint, ...client }) {
  if (!isSecureContext)
    throw new Error("Single sign-on needs the console to be served over HTTPS.");
  const pending = { state: random(), verifier: random(), hash: location.hash };
  const hash = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(pending.verifier));
  const base64 = btoa(String.fromCharCode(...new Uint8Array(hash)));
  const url = new URL(endpoint);
  const parameters = {
    ...client,
    response_type: "code",
    redirect_uri: here(),
    state: pending.state,
    code_challenge: base64.replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", ""),
    code_challenge_method: "S256",
  };
  for (const [name, value] of Object.entries(parameters)) url.searchParams.set(name, value);
  sessionStorage.setItem(PENDING, JSON.stringify(pending));
  location.assign(url);
}

export async function signInPage(signedIn, why) {
  const ways = await get("sign-in").catch((error) => ({ trouble: error.message }));
  const token = h("input", {
    type: "password",
    required: true,
    pattern: "\\s*[!-~]+\\s*",
    autocomplete: "off",
  });
  const submit = (event) => {
    event.preventDefault();
    adopt(token.value.trim());
    signedIn();
  };
  return h(
    "form.panel.sign-in",
    { onsubmit: submit },
    h("img", { src: "console/icon.svg", alt: "" }),
    h("h1", "Sign in to Perdure"),
    (why ?? ways.trouble) && notice("failed", why ?? ways.trouble),
    ways.oidc && button(".primary", "Use single sign-on", () => goToIssuer(ways.oidc)),
    h("label.field", h("span", "Token"), token),
    h(ways.oidc ? "button" : "button.primary", "Sign in"),
    h("p.muted", "Whoever runs ", h("code", "perdure api"), " can give you a token."),
  );
}
