use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::Rc,
};

use weft_rdma::{cm::Event, verbs::Completion};

use crate::{
    End,
    transport::{Context, Notice},
};

pub(super) enum Input {
    Cm(Event),
    Completion(Completion),
    /// The queue pair with this number has gone into its error state.
    PairFailed(u32, End),
    Failed(End),
}

/// The queued events of one request or connection. Its queue pair's depths bound it.
pub(super) struct Mailbox {
    context: Rc<Context>,
    pub(super) sequence: u64,
    /// The name of the device that its id is on, once it is on one.
    pub(super) device: RefCell<Option<String>>,
    /// Whether it is on its device's list of connections that wait to send, or for a region.
    pub(super) starved: Cell<bool>,
    /// Whether it is in the pacer's queue.
    pub(super) awaits_turn: Cell<bool>,
    is_closed: Cell<bool>,
    /// Whether it is a request that waits for a decision, which must be polled.
    pub(super) undecided: Cell<bool>,
    inputs: RefCell<VecDeque<Input>>,
}

impl Mailbox {
    pub(super) fn new(context: Rc<Context>, sequence: u64) -> Rc<Self> {
        let (device, starved, awaits_turn, is_closed, undecided, inputs) = Default::default();
        Rc::new(Self {
            context,
            sequence,
            device,
            starved,
            awaits_turn,
            is_closed,
            undecided,
            inputs,
        })
    }

    pub(super) fn push(&self, input: Input) {
        if self.is_closed.get() {
            return;
        }
        if self.inputs.borrow().is_empty() {
            self.wake();
        }
        self.inputs.borrow_mut().push_back(input);
    }

    pub(super) fn pop(&self) -> Option<Input> {
        self.inputs.borrow_mut().pop_front()
    }

    /// Drops its inputs from now on, because completions hold shared receive buffers.
    pub(super) fn close(&self) {
        self.is_closed.set(true);
        self.inputs.take();
    }

    pub(super) fn wake(&self) {
        self.context.post(Notice::Ready(self.sequence));
    }
}
