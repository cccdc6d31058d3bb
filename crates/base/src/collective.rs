//! The table of collectives. Calls between two ranks are in it too.

use crate::Rank;
use crate::keyword::keywords;

/// How many parts a call's input and output hold, with *n* ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BufferShape {
    OneToOne,
    OneToN,
    NToOne,
    NToN,
    InputOnly,
    OutputOnly,
}

/// What only the root does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RootRole {
    None,
    Source,
    Destination,
}

/// Each rank's parts are combined by an operator.
const REDUCES: u8 = 1;
/// The caller gives the length of each part.
const UNEVEN: u8 = 2;
/// The library makes the call for itself, to swap a few numbers.
const INTERNAL: u8 = 4;
/// It needs no matching call of the peer.
const ONE_SIDED: u8 = 8;

struct CollectiveRow {
    pattern: Collective,
    shape: BufferShape,
    root: RootRole,
    flags: u8,
}

macro_rules! collectives {
    ($($variant:ident $name:literal $pattern:ident $shape:ident $root:ident $($flag:ident)*;)*) => {
        keywords! {
            /// The kind of a call.
            Collective { $($variant = $name,)* }
        }

        const TABLE: &[CollectiveRow] = &[$(CollectiveRow {
            pattern: Collective::$pattern,
            shape: BufferShape::$shape,
            root: RootRole::$root,
            flags: 0 $(| $flag)*,
        }),*];
    };
}

collectives! {
    //                  name                     pattern        buffers     root         flags
    Barrier             "barrier"                Barrier        OneToOne    None;
    AllReduce           "all-reduce"             AllReduce      OneToOne    None         REDUCES;
    Broadcast           "broadcast"              Broadcast      OneToOne    Source;
    Reduce              "reduce"                 Reduce         OneToOne    Destination  REDUCES;
    AllGather           "all-gather"             AllGather      OneToN      None;
    ReduceScatter       "reduce-scatter"         ReduceScatter  NToOne      None         REDUCES;
    Gather              "gather"                 Gather         OneToN      Destination;
    Scatter             "scatter"                Scatter        NToOne      Source;
    AllToAll            "all-to-all"             AllToAll       NToN        None;
    AllGatherUneven     "all-gather-uneven"      AllGather      OneToN      None         UNEVEN;
    ReduceScatterUneven "reduce-scatter-uneven"  ReduceScatter  NToOne      None         UNEVEN REDUCES;
    AllToAllUneven      "all-to-all-uneven"      AllToAll       NToN        None         UNEVEN;
    Send                "send"                   Send           InputOnly   None;
    Receive             "receive"                Receive        OutputOnly  None;
    Split               "split"                  AllGather      OneToN      None         INTERNAL;
    Shrink              "shrink"                 AllGather      OneToN      None         INTERNAL;
    Finalize            "finalize"               AllGather      OneToN      None         INTERNAL;
    RegisterWindow      "register-window"        AllGather      OneToN      None         INTERNAL;
    AllReduceRmsNorm    "all-reduce-rms-norm"    AllReduce      OneToOne    None         REDUCES;
    PutSignal           "put-signal"             PutSignal      InputOnly   None         ONE_SIDED;
    Signal              "signal"                 PutSignal      InputOnly   None         ONE_SIDED;
    WaitSignal          "wait-signal"            WaitSignal     OutputOnly  None         ONE_SIDED;
    Grow                "grow"                   AllGather      OneToN      None         INTERNAL;
    Suspend             "suspend"                AllGather      OneToN      None         INTERNAL;
}

impl Collective {
    #[inline]
    const fn row(self) -> &'static CollectiveRow {
        &TABLE[self as usize]
    }

    /// The collective whose schedules this one runs.
    #[inline]
    pub const fn pattern(self) -> Self {
        self.row().pattern
    }

    #[inline]
    pub const fn shape(self) -> BufferShape {
        self.row().shape
    }

    #[inline]
    pub const fn root_role(self) -> RootRole {
        self.row().root
    }

    #[inline]
    pub const fn has_root(self) -> bool {
        !matches!(self.root_role(), RootRole::None)
    }

    #[inline]
    pub const fn reduces(self) -> bool {
        self.row().flags & REDUCES != 0
    }

    #[inline]
    pub const fn is_uneven(self) -> bool {
        self.row().flags & UNEVEN != 0
    }

    #[inline]
    pub const fn is_internal(self) -> bool {
        self.row().flags & INTERNAL != 0
    }

    #[inline]
    pub const fn is_point_to_point(self) -> bool {
        matches!(self.shape(), BufferShape::InputOnly | BufferShape::OutputOnly)
    }

    #[inline]
    pub const fn is_one_sided(self) -> bool {
        self.row().flags & ONE_SIDED != 0
    }

    /// Whether it is a send, a put or a signal.
    #[inline]
    pub const fn is_outgoing(self) -> bool {
        matches!(self.shape(), BufferShape::InputOnly)
    }

    /// How many parts one of `size` ranks needs in its input and in its output.
    #[inline]
    pub const fn parts(self, size: usize, is_root: bool) -> [usize; 2] {
        let [input, output] = match self.shape() {
            BufferShape::OneToOne => [1, 1],
            BufferShape::OneToN => [1, size],
            BufferShape::NToOne => [size, 1],
            BufferShape::NToN => [size, size],
            BufferShape::InputOnly => [1, 0],
            BufferShape::OutputOnly => [0, 1],
        };
        match self.root_role() {
            RootRole::Source if !is_root => [0, output],
            RootRole::Destination if !is_root => [input, 0],
            _ => [input, output],
        }
    }

    /// The block of the call's [`Layout`](crate::Layout) that one rank contributes to another's output, if any.
    #[inline]
    pub const fn block(self, size: usize, root: Rank, from: Rank, to: Rank) -> Option<usize> {
        match (self.root_role(), self.shape()) {
            (RootRole::Source, _) if from != root => None,
            (RootRole::Destination, _) if to != root => None,
            (_, BufferShape::OneToN) => Some(from),
            (_, BufferShape::NToOne) => Some(to),
            (_, BufferShape::NToN) => Some(from * size + to),
            _ => Some(0),
        }
    }
}
