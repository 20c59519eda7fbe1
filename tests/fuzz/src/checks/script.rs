//! An input to a state machine is a script: a byte of options, and then steps. A step is a byte that
//! names an action, and that action's bytes. Seeds are recorded between two real state machines.

use std::{collections::VecDeque, iter, time::Duration};

/// Lengths would be shorter, but each insertion would then garble all later steps.
const SEPARATOR: &[u8; 4] = b"\n--\n";
const MAX_STEPS: usize = 256;
/// Far more turns than any step calls for, so a state machine that takes them all is spinning.
pub(super) const MAX_TURNS: usize = 100_000;

/// How long a step may wait: from less than a round trip to more than any deadline.
const PAUSES_US: [u64; 6] = [100, 2000, 50_000, 1_000_000, 6_000_000, 31_000_000];

#[derive(Clone, Copy)]
pub(super) struct Step<'a> {
    pub action: u8,
    pub bytes: &'a [u8],
}

impl<'a> Step<'a> {
    fn new(bytes: &'a [u8]) -> Self {
        let (&action, bytes) = bytes.split_first().unwrap_or((&0, &[]));
        Self { action, bytes }
    }

    /// The first byte, for an action that needs a number.
    pub(super) fn argument(self) -> u8 {
        Self::new(self.bytes).action
    }

    /// What follows the argument.
    pub(super) fn rest(self) -> &'a [u8] {
        Self::new(self.bytes).bytes
    }

    pub(super) fn choose<T: Copy>(self, choices: &[T]) -> T {
        choices[usize::from(self.argument()) % choices.len()]
    }

    pub(super) fn pause(self) -> Duration {
        Duration::from_micros(self.choose(&PAUSES_US))
    }
}

/// Takes a step for the other party, in parts.
pub(super) type Out<'a> = &'a mut dyn FnMut(&[&[u8]]);

pub(super) trait Party {
    fn play(&mut self, step: Step<'_>, out: Out<'_>);
}

/// Plays a script to the party that `start` makes from its options. Nobody hears the answers.
pub(super) fn play<P: Party>(script: &[u8], start: impl FnOnce(u8) -> P) -> P {
    let Step { action: options, bytes: mut rest } = Step::new(script);
    let steps = iter::from_fn(|| {
        let end = rest.array_windows().position(|bytes| bytes == SEPARATOR).unwrap_or(rest.len());
        let step = (!rest.is_empty()).then(|| Step::new(&rest[..end]));
        rest = rest.get(end + SEPARATOR.len()..).unwrap_or_default();
        step
    });
    let mut party = start(options);
    steps.take(MAX_STEPS).for_each(|step| party.play(step, &mut |_| {}));
    party
}

/// Lets two parties talk, and writes down what one of them is given.
pub(super) struct Recording<Ours, Theirs> {
    pub ours: Ours,
    theirs: Theirs,
    script: Vec<u8>,
    /// How many of the next steps from one party to the other are lost.
    losses: usize,
}

impl<Ours: Party, Theirs: Party> Recording<Ours, Theirs> {
    pub(super) fn new(options: u8, ours: Ours, theirs: Theirs) -> Self {
        Self { ours, theirs, script: vec![options], losses: 0 }
    }

    pub(super) fn ours(&mut self, step: &[u8]) -> &mut Self {
        self.run(Turn::Ours(step.into()))
    }

    pub(super) fn theirs(&mut self, step: &[u8]) -> &mut Self {
        self.run(Turn::Theirs(step.into()))
    }

    pub(super) fn both(&mut self, step: &[u8]) -> &mut Self {
        self.ours(step).theirs(step)
    }

    pub(super) fn lose(&mut self, steps: usize) -> &mut Self {
        self.losses = steps;
        self
    }

    pub(super) fn script(&self) -> Vec<u8> {
        self.script.clone()
    }

    fn run(&mut self, first: Turn) -> &mut Self {
        let mut turns = VecDeque::from([first]);
        while let Some(turn) = turns.pop_front() {
            let mut pass = |turn| match self.losses {
                0 => turns.push_back(turn),
                _ => self.losses -= 1,
            };
            match turn {
                Turn::Ours(step) => {
                    self.script.extend(step.iter().chain(SEPARATOR));
                    self.ours.play(Step::new(&step), &mut |out| pass(Turn::Theirs(out.concat())));
                }
                Turn::Theirs(step) => {
                    self.theirs.play(Step::new(&step), &mut |out| pass(Turn::Ours(out.concat())));
                }
            }
        }
        self
    }
}

enum Turn {
    Ours(Vec<u8>),
    Theirs(Vec<u8>),
}
