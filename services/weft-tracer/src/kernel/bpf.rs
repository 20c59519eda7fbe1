//! Maps, programs and kprobes.

use std::{
    ffi::CString,
    fs, io,
    os::fd::{AsRawFd, OwnedFd},
};

use super::{checked, owned};
use crate::program::Instruction;

const MAP_CREATE: i32 = 0;
const MAP_LOOKUP: i32 = 1;
const PROGRAM_LOAD: i32 = 5;

const ARRAY_MAP: u32 = 2;
const LRU_MAP: u32 = 9;
pub(super) const RING_MAP: u32 = 27;
const KPROBE_PROGRAM: u32 = 2;

const KPROBE_TYPE: &str = "/sys/bus/event_source/devices/kprobe/type";
const PERF_FLAG_FD_CLOEXEC: libc::c_ulong = 8;
const PERF_EVENT_IOC_ENABLE: libc::Ioctl = 0x2400;
const PERF_EVENT_IOC_SET_BPF: libc::Ioctl = 0x4004_2408;

/// Two 32-bit fields of an attribute, whose other fields have 64 bits.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(second) << 32 | u64::from(first)
}

/// # Safety
///
/// Each address in `attributes` must be valid for what `command` does with it.
unsafe fn bpf(command: i32, attributes: &mut [u64]) -> io::Result<libc::c_long> {
    let size = size_of_val(attributes);
    // SAFETY: `attributes` has that size, and the caller vouches for what it points to.
    checked(unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_mut_ptr(), size) })
}

pub(super) fn create_map(kind: u32, key: u32, value: u32, entries: u32) -> io::Result<OwnedFd> {
    // SAFETY: the attributes have no address, and the result is a new descriptor.
    unsafe { Ok(owned(bpf(MAP_CREATE, &mut [pair(kind, key), pair(value, entries)])?)) }
}

/// A map that forgets its oldest entry when it is full.
pub(crate) fn create_lru_map(key: u32, value: u32, entries: u32) -> io::Result<OwnedFd> {
    create_map(LRU_MAP, key, value, entries)
}

/// A map of one number, to which programs add.
pub(crate) struct Counter(OwnedFd);

impl Counter {
    pub(crate) fn new() -> io::Result<Self> {
        create_map(ARRAY_MAP, 4, 8, 1).map(Self)
    }

    pub(crate) fn descriptor(&self) -> i32 {
        self.0.as_raw_fd()
    }

    pub(crate) fn get(&self) -> io::Result<u64> {
        let (key, mut value) = (0u32, 0u64);
        let mut attributes =
            [self.descriptor() as u64, &raw const key as u64, &raw mut value as u64];
        // SAFETY: `key` and `value` have the sizes that the map was made with.
        unsafe { bpf(MAP_LOOKUP, &mut attributes) }?;
        Ok(value)
    }
}

fn load_program(code: &[Instruction]) -> io::Result<OwnedFd> {
    // The kernel lets a program read its memory only under a licence that is compatible with its own.
    let licence = c"Dual MIT/GPL";
    let mut attributes = [
        pair(KPROBE_PROGRAM, code.len() as u32),
        code.as_ptr() as u64,
        licence.as_ptr() as u64,
        0,
        0,
        0,
        // The name that `bpftool prog` shows.
        u64::from_le_bytes(*b"weft_tra"),
        u64::from_le_bytes(*b"cer\0\0\0\0\0"),
    ];
    // SAFETY: the code has that length, the licence ends with a zero, and the result is a new descriptor.
    unsafe { Ok(owned(bpf(PROGRAM_LOAD, &mut attributes)?)) }
}

/// A probe at a function's call or return, for all processes. Dropping it removes it.
pub(crate) struct Kprobe(OwnedFd);

impl Kprobe {
    /// It does nothing until it is given a program.
    pub(crate) fn open(function: &str, at_return: bool) -> io::Result<Self> {
        let kind = fs::read_to_string(KPROBE_TYPE).ok().and_then(|it| it.trim().parse().ok());
        let kind = kind.ok_or(io::ErrorKind::Unsupported)?;
        let function = CString::new(function)?;
        // `struct perf_event_attr`, as far as `config2`.
        let mut attributes = [0; 9];
        attributes[0] = pair(kind, size_of_val(&attributes) as u32);
        attributes[1] = at_return.into();
        // Disabled.
        attributes[5] = 1;
        attributes[7] = function.as_ptr() as u64;
        // The event is on the first CPU, but its program runs on all.
        let (process, cpu, group) = (-1, 0, -1);
        // SAFETY: the attributes have the size that they state, the name ends with a zero, and the
        // result is a new descriptor.
        unsafe {
            let (call, attributes) = (libc::SYS_perf_event_open, attributes.as_mut_ptr());
            let opened = libc::syscall(call, attributes, process, cpu, group, PERF_FLAG_FD_CLOEXEC);
            Ok(Self(owned(checked(opened)?)))
        }
    }

    pub(crate) fn run(&self, code: &[Instruction]) -> io::Result<()> {
        let program = load_program(code)?;
        for (request, value) in
            [(PERF_EVENT_IOC_SET_BPF, program.as_raw_fd()), (PERF_EVENT_IOC_ENABLE, 0)]
        {
            // SAFETY: both requests take a number, and no pointer.
            checked(unsafe { libc::ioctl(self.0.as_raw_fd(), request, value) }.into())?;
        }
        Ok(())
    }
}
