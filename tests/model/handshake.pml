/* Handshakes among three nodes, against a server that lies. It follows secagg/_node/handshake.py.
 *
 * The server chooses between two handshake ids, and may reuse them. It records every message, and
 * shows any of them to any node at any time. A node may crash before or after each commit, and may
 * erase any handshake's keys at any time. The last node may be a colluder, which signs anything.
 *
 * Bounds: an honest node makes at most two offers, and all together make at most KEY_PAIRS, of
 * which a colluder uses up one. Any two or three nodes are an allowed cohort. There is one round,
 * and only node 0 is asked for it, since spending a round changes nothing at any other node.
 * HANDSHAKES_ONLY leaves out the crashes, the colluder and the round, so that more offers fit.
 * ALWAYS_CRASH loses each first reply, so that only repeated asks can complete a handshake.
 *
 * Cryptography is ideal: signatures cannot be forged, hashes do not collide, and a sealed message
 * says nothing without the private half. Transactions are atomic, and erased data is gone. Left
 * out: other sessions, a file that goes back to a backup, secrets in a process's memory, and a
 * thief who signs with stolen keys while a handshake is under way.
 *
 * An offer's number also names its key pair, and the secrets that its node draws when it seals for
 * it. Sets of offers are bit masks. A transcript is the set of offers that a node was shown, and a
 * key is the set of drawn secrets that went into it.
 *
 * Each WITHOUT_ macro takes one of the node's protections out. The checks of an offer's signature
 * and id have none, as the claims hold without them: a node seals only for a transcript with its
 * own offer, so a handshake with a false offer could never be opened. Nor has the cohort's check,
 * on which no claim here rests.
 */

/* The claims. -DCLAIMS=NAME checks one alone. */
#define SAME_VIEW 1   /* a node completes only if each honest member sealed for its transcript */
#define SAME_PAIR 2   /* honest nodes that complete one transcript hold the same pair secret, */
#define SAME_GROUP 4  /* and the same group key, unless a member is a colluder */
#define ONE_SEAL 8    /* an offer is sealed for one transcript, with one draw of secrets */
#define CURRENT 16    /* a round is spent only under the node's current transcript, */
#define ONE_UPLOAD 32 /* and only once */
#define SECRET 64     /* once both honest nodes are done with a pair secret, no theft reveals it */
#ifndef CLAIMS
#define CLAIMS 127
#endif

/* These two are false, and spin must show it. */
#define SAME_GROUP_ALWAYS 128 /* false, as a colluder can seal two different contributions */
#define NEVER_COMPLETES 256   /* false, as all three nodes can complete, and a round be spent */

#define CLAIM(name, holds) assert((CLAIMS & name) == 0 || (holds))

#ifndef KEY_PAIRS
#define KEY_PAIRS 4
#endif
#ifndef HANDSHAKES_ONLY
#define HANDSHAKES_ONLY false
#endif
#ifndef ALWAYS_CRASH
#define ALWAYS_CRASH false
#endif

/* Each position has three offers: two that its node may make, and one that the server forges. */
#define NODES 3
#define OFFERS (3 * NODES)
#define FIRST(node) (3 * (node))
#define SECOND(node) (3 * (node) + 1)
#define FORGED(node) (3 * (node) + 2)
#define OWNER(o) ((o) / 3)
#define OF(node) (7 << FIRST(node))
#define BIT(o) (1 << (o))
#define HAS(set, o) (((set) >> (o)) & 1)
#define MEMBER(node, set) (((set) & OF(node)) != 0)

/* The nodes' files. Each set covers all nodes. */
short pending;        /* offers that can still be sealed for, or opened */
short private;        /* offers whose private half is stored */
short drawn;          /* offers whose drawn secrets are stored */
short pairs;          /* offers whose handshake's pair secrets are stored */
short groups;         /* offers whose handshake's group key is stored */
short sealed[OFFERS]; /* the transcript that is committed for a pending offer */
bit spent;

/* Node 0's memory: the offer whose keys it has read, for a round that it has yet to spend. */
short training;

/* What the server has. */
short offered;      /* the honest nodes' signed offers */
short colluding;    /* the colluder's offers, which it signs with any id */
short second_id;    /* the offers that carry the second id */
short sent[OFFERS]; /* the transcript in the sealed messages that have left for an offer */
bit uploaded;

/* History, for the bounds and the claims. */
short made;
byte key_pairs;
short done;              /* offers whose node has erased them, or completed another handshake */
short completed[OFFERS]; /* the transcript under which an offer was opened */
short key[OFFERS];       /* the drawn secrets that it was opened with */

/* The step under way: a node, one of its offers, and the messages that the server shows it. */
byte me, mine, peer;
short shown;

hidden byte a, b;
hidden short both;

#define HONEST(node) (!MEMBER(node, colluding))

/* The process may die after its commit, so that its reply and its memory are lost. The main loop's
 * own CRASH covers a death before a commit, and one after an open, whose reply no node reads. */
#define CRASH training = training & ~OF(me)
#define REPLY_OR_CRASH(reply) if :: !ALWAYS_CRASH -> reply :: !HANDSHAKES_ONLY -> CRASH fi

/* From each position, the server shows one message that passes the node's check, or none. */
#define SHOW(passes) \
    for (peer : 0 .. NODES - 1) { \
        if \
        :: passes(FIRST(peer)) -> shown = shown | BIT(FIRST(peer)) \
        :: passes(SECOND(peer)) -> shown = shown | BIT(SECOND(peer)) \
        :: passes(FORGED(peer)) -> shown = shown | BIT(FORGED(peer)) \
        :: skip \
        fi \
    }

/* A thief gets every file and static key, and has every message. A pair secret takes the drawn
 * secrets of both directions, and either end of a direction gives that one away. */
#define READS(from, to) (HAS(drawn, from) || HAS(private, to))
#define DERIVES(x, y) (HAS(pairs, x) || HAS(pairs, y) || (READS(x, y) && READS(y, x)))

inline check_theft() {
    for (a : 0 .. OFFERS - 1) {
        if
        :: HAS(done, a) && completed[a] != 0 ->
            for (b : 0 .. OFFERS - 1) {
                CLAIM(SECRET, b == a || !HAS(completed[a] & done, b) || !DERIVES(a, b))
            }
        :: else
        fi
    }
    skip /* spin lets no loop end a d_step */
}

inline check_agreement() {
    for (a : 0 .. OFFERS - 1) {
        CLAIM(SAME_VIEW, a == mine || !HAS(completed[mine] & ~colluding, a) ||
                         sent[a] == completed[mine]);
        if
        :: OWNER(a) != me && completed[a] == completed[mine] ->
            both = OF(me) | OF(OWNER(a));
            CLAIM(SAME_PAIR, (key[a] & both) == (key[mine] & both));
            CLAIM(SAME_GROUP, key[a] == key[mine] || (completed[mine] & colluding) != 0);
            CLAIM(SAME_GROUP_ALWAYS, key[a] == key[mine])
        :: else
        fi
    }
}

/* Erases all that is stored for some of this node's offers, except group keys. */
inline erase(set) {
    pending = pending & ~(set);
    for (a : FIRST(me) .. SECOND(me)) {
        sealed[a] = (HAS(set, a) -> 0 : sealed[a])
    }
#ifndef WITHOUT_ERASING_PRIVATE
    private = private & ~(set);
#endif
#ifndef WITHOUT_ERASING_DRAWN
    drawn = drawn & ~(set);
#endif
#ifndef WITHOUT_ERASING_PAIRS
    pairs = pairs & ~(set);
#endif
#ifdef WITHOUT_KEEPING_SPENT
    spent = spent && me != 0;
#endif
}

/* Step 1. The two ids are interchangeable, so node 0's first offer has the first. */
#define STORED(id) ((pending | groups) & OF(me) & (id -> second_id : ~second_id))
#define NEXT (HAS(made, FIRST(me)) -> SECOND(me) : FIRST(me))
#define IN_BOUNDS(id) (key_pairs < KEY_PAIRS && !HAS(made, NEXT) && (id == 0 || NEXT != FIRST(0)))

inline offer(id) {
    if
    :: STORED(id) != 0 -> offered = offered | STORED(id)
    :: STORED(id) == 0 && IN_BOUNDS(id) ->
        mine = NEXT;
        key_pairs++;
        made = made | BIT(mine);
        second_id = second_id | (id << mine);
        pending = pending | BIT(mine);
        private = private | BIT(mine);
        REPLY_OR_CRASH(offered = offered | BIT(mine))
    fi
}

/* Step 2. A refused ask changes nothing. */
#define GOOD_OFFER(o) (HAS(colluding, o) || \
                       (HAS(offered, o) && HAS(second_id, o) == HAS(second_id, mine)))
#define ALLOWED_COHORT ((shown & ~OF(me)) != 0)

#ifdef WITHOUT_OWN_OFFER
#define HOLDS_MY_OFFER MEMBER(me, shown)
#else
#define HOLDS_MY_OFFER HAS(shown, mine)
#endif

#ifdef WITHOUT_ONE_SEAL
#define MAY_DRAW true
#else
#define MAY_DRAW (sealed[mine] == 0)
#endif

inline seal() {
    SHOW(GOOD_OFFER);
    if
    :: HOLDS_MY_OFFER && ALLOWED_COHORT ->
        CLAIM(ONE_SEAL, sent[mine] == 0);
        sealed[mine] = shown;
        drawn = drawn | BIT(mine);
        REPLY_OR_CRASH(sent[mine] = shown)
#ifdef WITHOUT_COMMIT_FIRST
    :: HOLDS_MY_OFFER && ALLOWED_COHORT -> sent[mine] = shown; CRASH
#endif
    :: else
    fi
}

/* Step 3. A message for another recipient is encrypted to another key, so it never passes. */
#ifdef WITHOUT_TRANSCRIPT
#define SEALED_FOR_ME(o) HAS(sent[o], mine)
#else
#define SEALED_FOR_ME(o) (sent[o] == sealed[mine])
#endif

#ifdef WITHOUT_SEAL_SIGNATURE
#define SERVER_MAKES(o) (HAS(colluding, o) || o == FORGED(OWNER(o)))
#else
#define SERVER_MAKES(o) HAS(colluding, o)
#endif

#define AWAITED(node) (node != me && MEMBER(node, sealed[mine]))
#define GOOD_SEAL(o) (AWAITED(OWNER(o)) && (SEALED_FOR_ME(o) || SERVER_MAKES(o)))
#define HEARD(node) (!AWAITED(node) || MEMBER(node, shown))

#ifdef WITHOUT_EVERY_MEMBER
#define HEARD_ALL true
#else
#define HEARD_ALL (HEARD(0) && HEARD(1) && HEARD(2))
#endif

inline open() {
    SHOW(GOOD_SEAL);
    if
    :: d_step {
        HEARD_ALL ->
        completed[mine] = sealed[mine];
        key[mine] = shown | BIT(mine);
        erase(OF(me));
        pairs = pairs | BIT(mine);
        groups = groups | BIT(mine);
        done = done | (made & OF(me) & ~BIT(mine));
        check_agreement();
        check_theft()
    }
    :: !HEARD_ALL
    fi
}

/* Age erases one handshake at a time. erase_keys is the same as doing so for each of them. */
inline expire() {
    d_step {
        erase(BIT(mine));
        groups = groups & ~BIT(mine);
        done = done | BIT(mine);
        check_theft()
    }
}

/* A handshake may end between the moment that a node reads its keys and this transaction. */
#ifdef WITHOUT_CURRENT
#define STILL_CURRENT true
#else
#define STILL_CURRENT ((training & pairs) != 0)
#endif

inline spend() {
    CLAIM(CURRENT, (training & done) == 0);
    CLAIM(ONE_UPLOAD, !uploaded);
    CLAIM(NEVER_COMPLETES, completed[FIRST(0)] != pairs || !MEMBER(1, pairs) || !MEMBER(2, pairs));
    spent = 1;
    training = 0;
    REPLY_OR_CRASH(uploaded = 1)
}

inline step_for(which) {
    mine = which;
    if
    :: HAS(pending, mine) && MAY_DRAW -> seal()
    :: sealed[mine] != 0 -> sent[mine] = sealed[mine] /* a repeated ask gets the stored reply */
    :: sealed[mine] != 0 -> open()
    :: expire()
    fi
}

init {
    if
    :: !HANDSHAKES_ONLY -> atomic { colluding = BIT(FIRST(2)) | BIT(SECOND(2)); key_pairs = 1 }
    :: skip
    fi;
    do
    :: atomic {
        if :: me = 0 :: me = 1 :: HONEST(2) -> me = 2 fi;
        if
        :: offer(0)
        :: offer(1)
        :: HAS(pending | groups, FIRST(me)) -> step_for(FIRST(me))
        :: HAS(pending | groups, SECOND(me)) -> step_for(SECOND(me))
        :: me == 0 && !spent && !HANDSHAKES_ONLY -> training = pairs & OF(me)
        :: me == 0 && !spent && training != 0 && STILL_CURRENT -> spend()
        :: CRASH
        fi;
        me = 0; mine = 0; peer = 0; shown = 0
    }
    od
}
