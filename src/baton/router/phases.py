"""Where a sequence can be on its way, and what may follow what."""

from enum import Enum, auto


class Phase(Enum):
    UNPLACED = auto()
    RESERVING = auto()  # the holder will start when the taker has room
    TICKETED = auto()  # the taker has room, and whoever claims its ticket will be the holder
    BORROWING = auto()  # the holder will start when a peer has lent it a cached prefix
    HELD = auto()  # a holder runs, and there is no taker
    MOVING = auto()  # a holder runs, and a taker is catching up
    ENDED = auto()


_STARTED = {Phase.BORROWING, Phase.MOVING}
MOVES = {
    Phase.UNPLACED: {Phase.RESERVING, Phase.BORROWING, Phase.HELD, Phase.ENDED},
    Phase.RESERVING: {Phase.TICKETED, *_STARTED, Phase.HELD, Phase.UNPLACED, Phase.ENDED},
    Phase.TICKETED: {*_STARTED, Phase.UNPLACED, Phase.ENDED},
    Phase.BORROWING: {Phase.MOVING, Phase.HELD, Phase.UNPLACED, Phase.ENDED},
    Phase.HELD: {Phase.MOVING, Phase.UNPLACED, Phase.ENDED},
    Phase.MOVING: {Phase.HELD, Phase.UNPLACED, Phase.ENDED},
    Phase.ENDED: set(),
}
