"""Setting up a federation: a site's key and rules, the terms, and each site's consent."""

import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import Study
from .._base.errors import UsageError
from .._base.files import read_file
from .._node.site_folder import SiteFolder
from .._protocol.agreement import study_of
from .._protocol.session import Terms
from . import agreement
from .arguments import Commands, add_command, fraction, given, privacy_options, whole
from .outputs import check_output, file_stem
from .parties import open_site
from .table_options import add_file_options, file_options, has_file_options
from .terminal import say, show

if TYPE_CHECKING:
    from .._study.consent import Acceptance

_RULES = (
    "validation_ratio",
    "sums",
    "max_failures",
    "max_key_days",
    "clip",
    "max_weight",
    "allow_plain",
)


def declare_site(commands: Commands) -> None:
    parser = add_command(commands, "site", _site, "make a site's key and its configuration")
    parser.add_argument("name", help="how the other parties will know this site")
    parser.add_argument(
        "-o", "--out", metavar="FILE", help="the configuration (default: NAME.json), by the keys"
    )
    parser.add_argument("--rekey", action="store_true", help="give a site that exists a new key")
    add = parser.add_argument_group("the site's rules; the defaults are strict").add_argument
    add("--validation-ratio", type=fraction, metavar="SHARE", help="rows held out (default: 0)")
    add("--sums", nargs="+", action="extend", metavar="NAME", help="further sums, such as scaffold")
    add("--max-failures", type=whole, metavar="N", help="failed steps before it stops (default: 3)")
    add("--max-key-days", type=float, metavar="DAYS", help="then it erases keys (default: 7)")
    add("--clip", type=float, metavar="LIMIT", help="the one range that a round may declare")
    add("--max-weight", type=whole, metavar="N", help="the one limit that it may set on weights")
    add("--allow-plain", nargs="+", action="extend", metavar="TASK", help="tasks sent in the clear")
    parser.add_privacy("the most that the site ever spends; it then sends nothing without noise")


def _site(arguments: Namespace) -> None:
    path, settings = arguments.out or f"{file_stem(arguments.name)}.json", _settings(arguments)
    if arguments.rekey:
        site = open_site(path)
        if site.name != arguments.name:
            raise UsageError(f"{path} belongs to the site {site.name!r}; give that name")
        if settings:
            raise UsageError(f"--rekey keeps the site's rules; to change them, edit {path}")
        site = site.rekey()
    elif os.path.lexists(path):
        raise UsageError(
            f"{path} exists already; pass --rekey to give that site a new key, or choose another "
            "name for a new site"
        )
    else:
        site = SiteFolder.create(path, arguments.name, **settings)
    key = site.config.identity
    say(f"wrote {path} and {key} (keep it private)")
    say(f"send {key.with_suffix('.pub')} to whoever builds the terms")
    if arguments.rekey:
        say("every site must then accept the new terms")
    say(f"fingerprint: {site.public.fingerprint}")


def _settings(arguments: Namespace) -> dict[str, Any]:
    settings = given(arguments, *_RULES)
    if "validation_ratio" in settings:
        settings["validation_ratio"] = float(settings["validation_ratio"])
    if budget := privacy_options(arguments):
        settings["budget"] = budget
    return settings


def declare_terms(commands: Commands) -> None:
    parser = add_command(commands, "terms", _terms, "build the terms from the public keys")
    parser.add_files("nodes", "PUB", "each site's .pub file", required=True)
    parser.add_file("--aggregator", "the aggregator's .pub file")
    parser.add_argument("--study", metavar="FILE", help="the study that the sites are to compute")
    agreement.add_options(parser, min_nodes="all, but 3 with --threshold, --group or --sparse")
    parser.add_output("the terms, which are public")


def _terms(arguments: Namespace) -> None:
    inputs = [*arguments.nodes, arguments.aggregator, arguments.modulus, arguments.study]
    check_output(arguments.out, force=arguments.force, inputs=inputs)
    (nodes, aggregator), options = agreement.parties(arguments), agreement.options(arguments)
    if not options.keys() & {"min_nodes", "threshold", "groups", "sparse"}:
        options["min_nodes"] = max(len(nodes), 3)
    if arguments.study is not None:
        options["study"] = Study.load(arguments.study)
    terms = Terms(nodes, aggregator, **options)
    study = _study_in_words(terms)
    terms.save(arguments.out, overwrite=arguments.force)
    say(f"wrote {arguments.out}; send it to every site, for `secagg accept`")
    _show(terms, study)


def declare_accept(commands: Commands) -> None:
    parser = add_command(commands, "accept", _accept, "read the terms, and bind a site to them")
    parser.add_argument("terms", help="the terms' file")
    parser.add_file("--site", "your site's configuration")
    parser.add_argument(
        "--fingerprint",
        metavar="HEX",
        help="the one agreed with the other sites; else you are asked",
    )
    add = parser.add_argument_group("if the terms hold a study").add_argument
    add("--data", metavar="PATH", help="your table, or the file or folder that the plan reads")
    add("--plan", metavar="FILE", help="your copy of the study's plan, if it has one")
    add_file_options(parser)


def _accept(arguments: Namespace) -> None:
    terms, site = Terms.load(arguments.terms), open_site(arguments.site)
    site.check_acceptable(terms)  # before anybody is asked
    acceptance = _acceptance(arguments, terms, site)
    _show(terms, _study_in_words(terms))
    if acceptance is not None:
        say(f"your data, {arguments.data}; these lines stay at your site:")
        for line in (*acceptance.findings, *(f"note: {each}" for each in acceptance.notes)):
            say(f"  {line}")
    if site.config.terms not in (None, terms.fingerprint):
        say(f"they replace the terms {site.config.terms}")
    if arguments.fingerprint is not None:
        agreement.check_fingerprint(arguments.terms, terms.fingerprint, arguments.fingerprint)
    elif not _is_confirmed():
        raise UsageError(
            "nothing was accepted; compare the fingerprint with the other sites by a route that "
            "the aggregator does not control, then answer yes or pass it as --fingerprint"
        )
    site = site.accept(terms) if acceptance is None else acceptance.accept()
    say(f"{site.name} has accepted these terms, and refuses all others. Its own rules:")
    show({name: getattr(site.config, name) for name in (*_RULES, "budget")})


def _acceptance(arguments: Namespace, terms: Terms, site: SiteFolder) -> "Acceptance | None":
    """Check the site's data and plan against the study, if the terms hold one."""
    if study_of(terms) is None:
        if arguments.data or arguments.plan or has_file_options(arguments):
            raise UsageError(
                f"{arguments.terms} holds no study, so leave out the data and the plan"
            )
        return None
    from .._study.agreed import AgreedStudy
    from .._study.consent import Acceptance

    study = AgreedStudy(terms)
    if not arguments.data:
        raise UsageError("these terms hold a study; name your data for it with --data")
    if study.plan_file is None and arguments.plan:
        raise UsageError("the study has no plan of its own, so leave --plan out")
    # The terms come from another party, so they never say which file to run.
    if study.plan_file is not None and not arguments.plan:
        raise UsageError(f"the study runs {study.plan_file}; read it, and pass it as --plan")
    plan = read_file(arguments.plan) if arguments.plan else None
    study.check_plan(plan, arguments.plan)
    return Acceptance(site, study, Path(arguments.data), file_options(arguments), plan)


def _study_in_words(terms: Terms) -> list[str]:
    if study_of(terms) is None:
        return []
    from .._study.agreed import AgreedStudy
    from .._study.words import study_in_words

    return study_in_words(AgreedStudy(terms))


def _is_confirmed() -> bool:
    if not sys.stdin.isatty():
        return False
    try:
        answer = input("Has every other site told you this same fingerprint? Type yes to accept: ")
    except EOFError:
        return False
    return answer.strip().lower() == "yes"


def _show(terms: Terms, study: list[str]) -> None:
    for line in study:
        say(line)
    agreement.show_roster(terms)
    agreement.show_options(terms)
    say(f"fingerprint: {terms.fingerprint}")
