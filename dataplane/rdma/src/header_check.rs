//! Checks hand-written declarations against the C headers, by compiling a static assertion for
//! each.
//!
//! Every expected value is taken from the Rust declaration itself, so a test cannot agree with the
//! header while the declaration does not.

use std::{
    ffi::{c_char, c_void},
    fmt::{Display, Write as _},
    process::Command,
};

/// A C program under construction.
#[must_use = "nothing is checked until `run`"]
pub(crate) struct HeaderCheck {
    source: String,
}

impl HeaderCheck {
    pub(crate) fn new(headers: &[&str]) -> Self {
        let headers = ["stddef.h", "stdint.h"].iter().chain(headers);
        Self { source: headers.map(|header| format!("#include <{header}>\n")).collect() }
    }

    /// The C constant expression has this value.
    pub(crate) fn value(&mut self, expression: &str, value: impl Display) {
        self.require(&format!("({expression}) == {value}"));
    }

    /// The C function has the signature of `declared`: pass `f as unsafe extern "C" fn(_, _) -> _`.
    pub(crate) fn function<F: CType>(&mut self, name: &str, _declared: F) {
        let signature = F::spelling();
        self.require(&format!("__builtin_types_compatible_p(__typeof__(&{name}), {signature})"));
    }

    /// For [`layout`]: the field that `_select` picks has this offset, and the same size, in C.
    pub(crate) fn field<S: CType, F>(&mut self, name: &str, offset: usize, _select: fn(&S) -> &F) {
        let owner = S::spelling();
        self.value(&format!("offsetof({owner}, {name})"), offset);
        self.value(&format!("sizeof((({owner} *)0)->{name})"), size_of::<F>());
    }

    /// For [`layout`]: the type has the same size and alignment in C.
    pub(crate) fn size<S: CType>(&mut self) {
        self.value(&format!("sizeof({})", S::spelling()), size_of::<S>());
        self.value(&format!("_Alignof({})", S::spelling()), align_of::<S>());
    }

    /// Panics with the compiler's words if any assertion is false.
    pub(crate) fn run(self) {
        if let Err(complaint) = self.compile() {
            panic!("the declarations differ from the C headers:\n{complaint}");
        }
    }

    fn require(&mut self, condition: &str) {
        writeln!(self.source, "_Static_assert({condition}, {condition:?});").unwrap();
    }

    fn compile(self) -> Result<(), String> {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("check.c");
        std::fs::write(&file, self.source).unwrap();
        let output = Command::new("cc").arg("-fsyntax-only").arg(file).output().expect("run cc");
        if output.status.success() {
            Ok(())
        } else {
            Err(String::from_utf8_lossy(&output.stderr).into_owned())
        }
    }
}

/// A Rust type that stands for a C type.
pub(crate) trait CType {
    fn spelling() -> String;

    /// Its spelling behind a pointer.
    fn pointee() -> String {
        Self::spelling()
    }
}

/// Names the C type of each Rust type: `c_types!(Port => "umad_port_t")`.
macro_rules! c_types {
    ($($rust:ty => $c:literal),+ $(,)?) => {$(
        impl $crate::header_check::CType for $rust {
            fn spelling() -> String {
                $c.to_owned()
            }
        }
    )+};
}

/// Checks a struct's size and alignment, and each field: `layout!(check, Port { lid, state })`.
macro_rules! layout {
    ($check:ident, $rust:ty { $($field:ident),* $(,)? }) => {
        $check.size::<$rust>();
        $($check.field(
            stringify!($field),
            std::mem::offset_of!($rust, $field),
            |owner: &$rust| &owner.$field,
        );)*
    };
}

pub(crate) use {c_types, layout};

c_types! {
    () => "void", c_void => "void", i8 => "char", u16 => "uint16_t", i32 => "int",
    u32 => "unsigned", i64 => "long", u64 => "uint64_t", usize => "size_t", isize => "ssize_t",
}

impl CType for u8 {
    fn spelling() -> String {
        "uint8_t".to_owned()
    }

    /// Where C's `char` is unsigned, Rust cannot tell a string from bytes. Strings are commoner.
    fn pointee() -> String {
        if c_char::MIN == 0 { "char".to_owned() } else { Self::spelling() }
    }
}

impl<T: CType> CType for *mut T {
    fn spelling() -> String {
        format!("{} *", T::pointee())
    }
}

impl<T: CType> CType for *const T {
    fn spelling() -> String {
        format!("{} const *", T::pointee())
    }
}

macro_rules! function_types {
    ($(($($argument:ident),*))+) => {$(
        impl<R: CType, $($argument: CType),*> CType for unsafe extern "C" fn($($argument),*) -> R {
            fn spelling() -> String {
                let arguments: &[String] = &[$($argument::spelling()),*];
                let list = if arguments.is_empty() { "void".into() } else { arguments.join(", ") };
                format!("{} (*)({list})", R::spelling())
            }
        }
    )+};
}

function_types! {
    () (A) (A, B) (A, B, C) (A, B, C, D) (A, B, C, D, E) (A, B, C, D, E, F)
}

#[test]
fn a_wrong_value_layout_or_signature_is_caught() {
    #[repr(C)]
    struct Swapped {
        rem: i32,
        quot: i32,
    }
    c_types!(Swapped => "div_t");

    let compiles = |build: fn(&mut HeaderCheck)| {
        let mut check = HeaderCheck::new(&["stdlib.h"]);
        build(&mut check);
        check.compile().is_ok()
    };
    assert!(compiles(|check| {
        check.value("EXIT_FAILURE", 1);
        check.function("getenv", libc::getenv as unsafe extern "C" fn(_) -> _);
        layout!(check, Swapped {});
    }));
    assert!(!compiles(|check| check.value("EXIT_FAILURE", 2)));
    assert!(!compiles(|check| check.function("atol", libc::atoi as unsafe extern "C" fn(_) -> _)));
    assert!(!compiles(|check| {
        layout!(check, Swapped { rem, quot });
    }));
}
