/* One request of the threshold protocol, against a server that lies.
 *
 * The model picks a cohort of 3 to 6 nodes, a threshold, colluders, groups and two survivor
 * lists. The server then shows either list to any node, in any order and any number of times,
 * in an ask for a signature or for the second sum of a sized round. Nodes crash at any point.
 *
 * Claim: at most one set of honest nodes is ever opened. It has two or more members, and holds
 * all or none of each group's honest nodes.
 *
 * Two lists are enough: a node releases shares only for a list with t signatures, and answers a
 * second sum only for the list in its file. ONE_LIST asserts that no two lists get that far, and
 * any counterexample to that needs just two.
 *
 * Cryptography is ideal: signatures cannot be forged, and fewer than t shares say nothing.
 * Sets of nodes are bit masks. Each WITHOUT_ macro takes one of the node's checks out.
 */

#define MAX 6
#ifndef LARGEST
#define LARGEST MAX
#endif
#define BIT(i) (1 << (i))
#define HAS(set, i) (((set) >> (i)) & 1)
#define SIZE(s) (HAS(s,0) + HAS(s,1) + HAS(s,2) + HAS(s,3) + HAS(s,4) + HAS(s,5))
#define NONE 2

byte n, t;
byte colluders; /* these sign any list, and give the server all their shares and seeds */
byte restored;  /* a colluder that follows the protocol, but whose file may go back to a backup */
byte honest;
byte group;     /* one of two groups, the other being the rest; 0 without groups */
byte list[2];

byte file[MAX] = NONE; /* which list each node has committed */
byte signatures[2], shares[2], second[2]; /* for each list, the nodes whose reply has left */
byte opened;
byte me; /* the node that the server is talking to */

hidden byte i, j, k, l, part, grown, known, before;

#define ALL (BIT(n) - 1)
#define REST (ALL & ~group)
#define WILLING (colluders & ~restored)
#define WHOLE(set, g) (((set) & (g)) == 0 || ((set) & (g)) == (g))
#define CERTIFIED(l) (SIZE((signatures[l] | WILLING) & list[l]) >= t)
#define SUMMED(l) ((list[l] & ~WILLING & ~second[l]) == 0)
#define FEWEST (group == 0 -> t : (SIZE(group) >= t -> SIZE(group) : \
                                  (SIZE(REST) >= t -> SIZE(REST) : n)))

#ifdef WITHOUT_GROUPS
#define ACCEPTABLE(set) (SIZE(set) >= t)
#else
#define ACCEPTABLE(set) (SIZE(set) >= t && (group == 0 || (WHOLE(set, group) && WHOLE(set, REST))))
#endif

/* A holder releases its share of a listed node's self seed, and of its seeds with the unlisted. */
#define SELF_SHARES(l, a) (HAS(list[l], a) -> shares[l] : 0)
#define PAIR_SHARES(l, a, b) (HAS(list[l], a) && !HAS(list[l], b) -> shares[l] : 0)
#define SELF_KNOWN(a) (SIZE(WILLING | SELF_SHARES(0, a) | SELF_SHARES(1, a)) >= t)
#define PAIR_KNOWN(a, b) (SIZE(WILLING | PAIR_SHARES(0, a, b) | PAIR_SHARES(1, a, b)) >= t)

inline open(set) {
    if
    :: opened != 0 && opened != set -> printf("two lists: %d and %d\n", list[0], list[1])
    :: else
    fi;
    assert(opened == 0 || opened == set);
    opened = set;
#ifndef WITHOUT_COLLUDERS
    assert(SIZE(set) >= 2);
#endif
    assert(WHOLE(set, group & honest))
}

/* Unknown pair seeds tie nodes into parts. A part is open once all its self seeds are known. */
inline unmask() {
    for (i : 0 .. n - 1) {
        part = BIT(i) & honest;
        grown = 0;
        do
        :: part == grown -> break
        :: else ->
            grown = part;
            for (j : 0 .. n - 1) {
                for (k : 0 .. n - 1) {
                    if
                    :: HAS(grown, j) && HAS(honest, k) && !PAIR_KNOWN(j, k) && !PAIR_KNOWN(k, j) ->
                        part = part | BIT(k)
                    :: else
                    fi
                }
            }
        od;
        known = part != 0;
        for (j : 0 .. n - 1) {
            known = known && (!HAS(part, j) || SELF_KNOWN(j))
        }
        if
        :: known -> open(part)
        :: else
        fi
    }
}

/* Releasing shares changes nothing in a node, so the server asks for them as soon as it can. */
inline learn() {
    before = SIZE(shares[0]) + SIZE(shares[1]);
    for (i : 0 .. n - 1) {
        if
        :: file[i] != NONE && CERTIFIED(file[i]) -> shares[file[i]] = shares[file[i]] | BIT(i)
        :: else
        fi
    }
    if
    :: SIZE(shares[0]) + SIZE(shares[1]) > before -> unmask()
    :: else
    fi;
    for (l : 0 .. 1) {
        if
        :: SUMMED(l) && (list[l] & honest) != 0 -> part = list[l] & honest; open(part)
        :: else
        fi
    }
#ifdef ONE_LIST
    assert(!((shares[0] != 0 || SUMMED(0)) && (shares[1] != 0 || SUMMED(1))));
#endif
    skip
}

#define TAKES(l) (HAS(list[l] & ~WILLING, me) && ACCEPTABLE(list[l]) && (file[me] == NONE || file[me] == l))

inline sign(which) {
    d_step { TAKES(which) -> file[me] = which; signatures[which] = signatures[which] | BIT(me); learn() }
}

/* The process dies after its commit and before its reply, and starts again from its file. */
inline crash(which) {
#ifdef WITHOUT_FILE
    d_step { TAKES(which) -> file[me] = NONE }
#else
    d_step { TAKES(which) -> file[me] = which; learn() }
#endif
}

inline sum_again(which) {
#ifdef WITHOUT_SECOND_SUM_COMMIT
    d_step { TAKES(which) -> second[which] = second[which] | BIT(me); learn() }
#else
    d_step { TAKES(which) -> file[me] = which; second[which] = second[which] | BIT(me); learn() }
#endif
}

/* Nodes that differ in their number alone are interchangeable, so they come sorted. */
#define ROLE(i) (16 * HAS(restored, i) + 8 * HAS(group, i) + 4 * HAS(colluders, i) + \
                 2 * HAS(list[0], i) + HAS(list[1], i))
#define DONE(i) (16 * file[i] + 8 * HAS(signatures[0], i) + 4 * HAS(signatures[1], i) + \
                 2 * HAS(second[0], i) + HAS(second[1], i))

/* A choice that the terms forbid blocks, which ends that branch of the search. */
inline choose_terms() {
    select (n : 3 .. LARGEST);
    for (me : 0 .. n - 1) {
        if :: group = group | BIT(me) :: skip fi;
        if
        :: colluders = colluders | BIT(me)
        :: me == n - 1 -> colluders = colluders | BIT(me); restored = BIT(me)
        :: skip
        fi;
        if :: list[0] = list[0] | BIT(me) :: 2 * (me + 1 - SIZE(list[0])) < n fi;
        if :: list[1] = list[1] | BIT(me) :: 2 * (me + 1 - SIZE(list[1])) < n fi;
        me == 0 || ROLE(me - 1) <= ROLE(me)
    }
    honest = ALL & ~colluders;
    group == 0 || (SIZE(group) >= SIZE(colluders) + 2 && SIZE(REST) >= SIZE(colluders) + 2);
    t = n / 2 + 1;
    do :: t < n -> t++ :: break od;
    list[0] > list[1] && SIZE(list[0]) >= t && SIZE(list[1]) >= t;
    FEWEST >= SIZE(colluders) + 2;
#ifndef WITHOUT_COLLUDERS
    SIZE(colluders) < 2 * t - n;
#endif
    me = 0
}

/* Steps of different nodes commute, and the server forgets nothing. So it loses nothing by taking
 * one node at a time, as long as a node whose file goes back comes last. */
init {
    atomic { choose_terms() }
    do
    :: sign(0)
    :: sign(1)
    :: crash(0)
    :: crash(1)
    :: sum_again(0)
    :: sum_again(1)
    :: d_step { HAS(restored, me) -> file[me] = NONE }
    :: d_step { me < n - 1 && (me == 0 || ROLE(me - 1) < ROLE(me) || DONE(me - 1) <= DONE(me)) -> me++ }
    od
}
