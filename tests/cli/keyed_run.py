"""Sites under terms with a handshake, by the command line."""

from secagg import Terms

ROSTER = "a.pub b.pub d.pub --aggregator hub.pub"
HUB = "--session s --identity hub.key"


def make_keys(secagg, names="abd", rules=""):
    secagg("identity hub -o hub.key")
    for name in names:
        secagg(f"site {name} {rules}")


def own(name):
    return f"--site {name}.json --session s"


def join(secagg, names="abd", options="", rules=""):
    make_keys(secagg, names, rules)
    keys = " ".join(f"{name}.pub" for name in names)
    secagg(f"terms {keys} --aggregator hub.pub --handshake {options} -o t")
    secagg("session --terms t -o s")
    for name in names:
        secagg(f"accept t --site {name}.json --fingerprint {Terms.load('t').fingerprint}")
        secagg(f"node {own(name)}")


def answer_all(secagg, names):
    """Return the answers' files."""
    for name in names:
        secagg(f"answer asks/{name}.ask {own(name)} -o {name}.m --force")
    return " ".join(f"{name}.m" for name in names)


def shake_hands(secagg, names="abd"):
    secagg(f"handshake {HUB} -o asks --force")
    for _ in range(3):
        secagg(f"handshake {answer_all(secagg, names)} {HUB} -o asks --force")
