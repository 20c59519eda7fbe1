//! Writes a hook's eBPF instructions.
//!
//! A program only follows pointers and copies fields, at offsets that are known once its module has
//! loaded. It has no loop and no wait, and writes to nothing but its own maps.
//!
//! Writing the instructions here means that the build needs no BPF compiler, and that a field which
//! a kernel lacks costs only that field.

use std::{collections::BTreeMap, os::fd::RawFd};

use crate::{
    btf::Location,
    hooks::{Field, Hook, Owner, Plan, Source, When},
    record::{Bytes, CGROUP_DEPTH, Number, RECORD_LEN},
};

/// Where `struct pt_regs` has a function's first three arguments, and its result.
pub(crate) const REGISTERS: Option<([i16; 3], i16)> = if cfg!(target_arch = "x86_64") {
    Some(([112, 104, 96], 80))
} else if cfg!(all(target_arch = "aarch64", target_endian = "little")) {
    Some(([0, 8, 16], 0))
} else {
    None
};

/// The key of the map of calls: the thread and the hook.
pub(crate) const CALL_KEY_LEN: u32 = 16;
/// Its value: the arguments.
pub(crate) const CALL_LEN: u32 = 24;

pub(crate) struct Maps {
    pub(crate) records: RawFd,
    /// The calls that have not returned.
    pub(crate) calls: RawFd,
    /// One counter.
    pub(crate) dropped: RawFd,
}

// Registers. A helper takes R1 to R5 and overwrites them, and its result is in R0.
const R0: u8 = 0;
const R1: u8 = 1;
const R2: u8 = 2;
const R3: u8 = 3;
const R4: u8 = 4;
const CONTEXT: u8 = 6;
const POINTER: u8 = 7;
const RECORD: u8 = 8;
const STACK: u8 = 10;

// The stack.
const ARGUMENTS: i16 = -24;
const KEY: i16 = -40;
const OWNER: i16 = -48;
/// Fields that lie within this many bytes are read with one call, which is most of a read's cost.
const SPAN_LEN: u32 = 160;
const SPAN: i16 = OWNER - SPAN_LEN as i16;
/// The pointers that are being followed, downwards from here.
const POINTERS: i16 = SPAN - 8;

// Operations, all on 64 bits. Those with an operand take a constant, but for COPY.
const ADD: u8 = 0x07;
const SET: u8 = 0xb7;
const COPY: u8 = 0xbf;
const LOAD: u8 = 0x79;
const STORE: u8 = 0x7b;
const STORE_CONSTANT: u8 = 0x7a;
const ATOMIC_ADD: u8 = 0xdb;
/// A width in bytes, and the load and the store that have it.
const WIDTHS: [(u32, u8, u8); 4] =
    [(8, LOAD, STORE), (4, 0x61, 0x63), (2, 0x69, 0x6b), (1, 0x71, 0x73)];
const SET_WIDE: u8 = 0x18;
const IF_EQUAL: u8 = 0x15;
const IF_UNEQUAL: u8 = 0x55;
const IF_BELOW: u8 = 0xa5;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

// What the operand of SET_WIDE is.
const PLAIN: u8 = 0;
const MAP: u8 = 1;
const MAP_VALUE: u8 = 2;

const MAX_ERRNO: i32 = 4095;
const ONLY_IF_NEW: i32 = 1;

#[derive(Clone, Copy)]
enum Helper {
    MapLookup = 1,
    MapUpdate = 2,
    MapDelete = 3,
    MonotonicTime = 5,
    CurrentIds = 14,
    CurrentTask = 35,
    ReadKernel = 113,
    ReadKernelText = 115,
    RingReserve = 131,
    RingSubmit = 132,
}

pub(crate) type Instruction = [u8; 8];

/// Runs at a call, and keeps the arguments for the program that runs at its return.
pub(crate) fn keep_arguments(hook: i32, maps: &Maps) -> Vec<Instruction> {
    let mut code = Code::new();
    code.save_arguments();
    code.make_key(hook);
    let update = |code: &mut Code, flags| {
        code.map_and_key(maps.calls);
        code.address(R3, STACK, ARGUMENTS.into());
        code.push(SET, R4, 0, 0, flags);
        code.call(Helper::MapUpdate);
    };
    update(&mut code, ONLY_IF_NEW);
    let kept = code.jump(IF_EQUAL, R0, 0);
    // The kernel follows only so many calls at once, and did not report this thread's last return.
    code.count_drop(maps);
    update(&mut code, 0);
    code.finish(&[kept])
}

/// Makes a record. `index` is the one that [`keep_arguments`] was given.
pub(crate) fn report(hook: &Hook, index: i32, plan: &Plan, maps: &Maps) -> Vec<Instruction> {
    let mut code = Code::new();
    let result = REGISTERS.map_or(0, |it| it.1);
    let mut ignored = Vec::new();
    match hook.when {
        When::Called | When::CalledWithSecond => code.save_arguments(),
        When::Returned | When::Failed => ignored.push(code.take_arguments(index, maps)),
    }
    if hook.when == When::CalledWithSecond {
        code.push(LOAD, R0, STACK, ARGUMENTS + 8, 0);
        ignored.push(code.jump(IF_EQUAL, R0, 0));
    } else if hook.when == When::Failed {
        code.push(LOAD, R0, CONTEXT, result, 0);
        ignored.push(code.jump(IF_BELOW, R0, -MAX_ERRNO));
    }

    code.reserve(maps);
    let at = |field: Number| field.range().start as i16;
    code.push(STORE_CONSTANT, RECORD, 0, at(Number::Kind), hook.kind as i32);
    let unread = plan.unread.iter().fold(0, |bits, (field, _)| match *field {
        Field::Number(number) => bits | 1 << number as u32,
        Field::Bytes(_) => bits,
    });
    code.set_wide(R0, PLAIN, unread);
    code.push(STORE, RECORD, R0, at(Number::Unread), 0);
    code.call(Helper::MonotonicTime);
    code.push(STORE, RECORD, R0, at(Number::Time), 0);
    for (field, base, offset) in [
        (Number::Result, CONTEXT, result),
        (Number::FirstArgument, STACK, ARGUMENTS),
        (Number::ThirdArgument, STACK, ARGUMENTS + 16),
    ] {
        code.push(LOAD, R0, base, offset, 0);
        code.push(STORE, RECORD, R0, at(field), 0);
    }

    code.push(STORE_CONSTANT, STACK, 0, OWNER, 0);
    match &plan.owner {
        Owner::Caller => {
            code.call(Helper::CurrentTask);
            code.push(STORE, STACK, R0, OWNER, 0);
        }
        Owner::At(_) | Owner::Unknown => {}
    }
    let mut reads = BTreeMap::<i16, Vec<Read>>::new();
    if let Owner::At(location) = &plan.owner {
        let owner = Read { from: location.clone(), to: (STACK, OWNER), is_text: false };
        reads.entry(ARGUMENTS).or_default().push(owner);
    }
    for (field, source, location) in &plan.copies {
        let slot = match source {
            Source::Argument(index) => ARGUMENTS + 8 * i16::from(*index),
            Source::Owner => OWNER,
        };
        reads.entry(slot).or_default().push(Read::of(*field, location.clone()));
    }
    // The owner has the lowest slot, and is known only once the arguments have been read.
    for (slot, reads) in reads.into_iter().rev() {
        code.follow(slot, reads, POINTERS);
    }
    code.push(COPY, R1, RECORD, 0, 0);
    code.push(SET, R2, 0, 0, 0);
    code.call(Helper::RingSubmit);
    code.finish(&ignored)
}

struct Read {
    from: Location,
    /// A register and an offset from it.
    to: (u8, i16),
    /// It ends at a zero byte, and what lies beyond that may be unreadable.
    is_text: bool,
}

impl Read {
    fn of(field: Field, mut from: Location) -> Self {
        let (range, is_text) = match field {
            Field::Number(number) => (number.range(), false),
            Field::Bytes(bytes) => (bytes.range(), bytes.is_text() && from.is_pointer),
        };
        if is_text {
            from.pointers.push(std::mem::take(&mut from.offset));
            from.size = u32::MAX;
        }
        from.size = from.size.min(range.len() as u32);
        Self { from, to: (RECORD, range.start as i16), is_text }
    }
}

struct Code(Vec<Instruction>);

/// A forward jump whose target is not yet written.
#[derive(Clone, Copy)]
#[must_use]
struct Jump(usize);

impl Code {
    fn new() -> Self {
        let mut code = Self(Vec::new());
        code.push(COPY, CONTEXT, R1, 0, 0);
        code
    }

    fn push(&mut self, operation: u8, target: u8, source: u8, offset: i16, constant: i32) {
        let ([a, b], [c, d, e, f]) = (offset.to_le_bytes(), constant.to_le_bytes());
        self.0.push([operation, source << 4 | target, a, b, c, d, e, f]);
    }

    fn set_wide(&mut self, target: u8, meaning: u8, value: u64) {
        self.push(SET_WIDE, target, meaning, 0, value as i32);
        self.push(0, 0, 0, 0, (value >> 32) as i32);
    }

    fn address(&mut self, target: u8, base: u8, offset: i32) {
        self.push(COPY, target, base, 0, 0);
        self.push(ADD, target, 0, 0, offset);
    }

    fn call(&mut self, helper: Helper) {
        self.push(CALL, 0, 0, 0, helper as i32);
    }

    fn jump(&mut self, condition: u8, register: u8, constant: i32) -> Jump {
        self.push(condition, register, 0, 0, constant);
        Jump(self.0.len() - 1)
    }

    fn land(&mut self, jumps: &[Jump]) {
        for &Jump(from) in jumps {
            let distance = (self.0.len() - from - 1) as i16;
            self.0[from][2..4].copy_from_slice(&distance.to_le_bytes());
        }
    }

    fn exit(&mut self) {
        self.push(SET, R0, 0, 0, 0);
        self.push(EXIT, 0, 0, 0, 0);
    }

    fn finish(mut self, jumps: &[Jump]) -> Vec<Instruction> {
        self.land(jumps);
        self.exit();
        self.0
    }

    fn save_arguments(&mut self) {
        for (slot, register) in (0..).zip(REGISTERS.unwrap_or_default().0) {
            self.push(LOAD, R0, CONTEXT, register, 0);
            self.push(STORE, STACK, R0, ARGUMENTS + 8 * slot, 0);
        }
    }

    fn make_key(&mut self, hook: i32) {
        self.call(Helper::CurrentIds);
        self.push(STORE, STACK, R0, KEY, 0);
        self.push(STORE_CONSTANT, STACK, 0, KEY + 8, hook);
    }

    fn map_and_key(&mut self, map: RawFd) {
        self.set_wide(R1, MAP, map as u64);
        self.address(R2, STACK, KEY.into());
    }

    /// Jumps if the call began before the hook was attached.
    fn take_arguments(&mut self, hook: i32, maps: &Maps) -> Jump {
        self.make_key(hook);
        self.map_and_key(maps.calls);
        self.call(Helper::MapLookup);
        let unknown = self.jump(IF_EQUAL, R0, 0);
        for offset in [0, 8, 16] {
            self.push(LOAD, R1, R0, offset, 0);
            self.push(STORE, STACK, R1, ARGUMENTS + offset, 0);
        }
        self.map_and_key(maps.calls);
        self.call(Helper::MapDelete);
        unknown
    }

    fn count_drop(&mut self, maps: &Maps) {
        self.set_wide(R1, MAP_VALUE, maps.dropped as u64);
        self.push(SET, R2, 0, 0, 1);
        self.push(ATOMIC_ADD, R1, R2, 0, 0);
    }

    /// Gets a record whose fields are 0 or empty. If the ring is full, the program counts that and ends.
    fn reserve(&mut self, maps: &Maps) {
        self.set_wide(R1, MAP, maps.records as u64);
        self.push(SET, R2, 0, 0, RECORD_LEN as i32);
        self.push(SET, R3, 0, 0, 0);
        self.call(Helper::RingReserve);
        let reserved = self.jump(IF_UNEQUAL, R0, 0);
        self.count_drop(maps);
        self.exit();
        self.land(&[reserved]);
        self.push(COPY, RECORD, R0, 0, 0);
        let cgroup = |level| Bytes::Cgroup(level).range().start;
        for offset in (0..cgroup(0)).step_by(8).chain((0..CGROUP_DEPTH).map(cgroup)) {
            self.push(STORE_CONSTANT, RECORD, 0, offset as i16, 0);
        }
    }

    /// Makes the reads that start at the pointer in `slot`, and follows each further pointer once.
    /// It reads nothing behind a null pointer, and the helpers give zeros for a bad one.
    fn follow(&mut self, slot: i16, reads: Vec<Read>, mut free: i16) {
        self.push(LOAD, POINTER, STACK, slot, 0);
        let null = self.jump(IF_EQUAL, POINTER, 0);
        let (mut here, mut beyond) = (Vec::new(), BTreeMap::<u32, Vec<Read>>::new());
        for mut read in reads {
            if !read.from.pointers.is_empty() {
                beyond.entry(read.from.pointers.remove(0)).or_default().push(read);
            } else if read.is_text {
                self.read(read.from.offset, read.from.size, read.to, Helper::ReadKernelText);
            } else {
                here.push((read.from.offset, read.from.size, read.to));
            }
        }
        let mut next = Vec::new();
        for (offset, reads) in beyond {
            here.push((offset, 8, (STACK, free)));
            next.push((free, reads));
            free -= 8;
        }
        here.sort_unstable();
        let mut left = &here[..];
        while let [(first, ..), ..] = left {
            let start = first & !7;
            let count = left.iter().take_while(|it| it.0 + it.1 <= start + SPAN_LEN).count();
            let span;
            (span, left) = left.split_at(count.max(1));
            let end = span.iter().map(|it| it.0 + it.1).fold(start, u32::max);
            self.read(start, end - start, (STACK, SPAN), Helper::ReadKernel);
            for &(offset, size, to) in span {
                self.copy_from_span(offset - start, size, to);
            }
        }
        next.into_iter().for_each(|(slot, reads)| self.follow(slot, reads, free));
        self.land(&[null]);
    }

    /// The verifier takes only aligned loads from the stack.
    fn copy_from_span(&mut self, offset: u32, size: u32, to: (u8, i16)) {
        let fits = |width: u32| offset.is_multiple_of(width) && size.is_multiple_of(width);
        let (width, load, store) = WIDTHS.into_iter().find(|it| fits(it.0)).unwrap_or(WIDTHS[3]);
        for at in (0..size as i16).step_by(width as usize) {
            self.push(load, R0, STACK, SPAN + offset as i16 + at, 0);
            self.push(store, to.0, R0, to.1 + at, 0);
        }
    }

    fn read(&mut self, offset: u32, size: u32, to: (u8, i16), helper: Helper) {
        self.address(R1, to.0, to.1.into());
        self.push(SET, R2, 0, 0, size as i32);
        self.address(R3, POINTER, offset as i32);
        self.call(helper);
    }
}
