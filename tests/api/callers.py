"""Who may call the API in these tests, and the token of each."""

ROLES = {
    "vera": "view",
    "ada": "approve",
    "bob": "approve",
    "otto": "operate",
    "hook": "publish",
    "root": "approve+operate",
}


def secret(name):
    return f"{name}-secret-0123456789"


def bearer(name):
    return {"Authorization": f"Bearer {secret(name)}"}


TOKENS = {"PERDURE_API_TOKENS": ",".join(f"{n}:{r}:{secret(n)}" for n, r in ROLES.items())}
