//! Finds the fields of kernel structures, in the descriptions under `/sys/kernel/btf`.
//!
//! For a module without BTF, only leading fields are read, at upstream Linux's offsets. The
//! kernel's own BTF is no guide there, since it describes the modules that a vendor's replace.

use std::collections::HashMap;

const MAGIC_AND_VERSION: u32 = 0x01_eb9f;
/// Bounds typedefs of typedefs, and anonymous members within each other.
const MAX_DEPTH: usize = 16;
/// Bounds the members that one search visits.
const MAX_MEMBERS: usize = 1 << 14;

const INT: u32 = 1;
const POINTER: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const TYPEDEF: u32 = 8;
const RESTRICT: u32 = 11;
const TYPE_TAG: u32 = 18;
const ENUM64: u32 = 19;

/// The way from a pointer to a field.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Location {
    /// The offsets of the pointers to follow, in order.
    pub pointers: Vec<u32>,
    /// The field's offset from the last of them.
    pub offset: u32,
    pub size: u32,
    pub is_pointer: bool,
}

/// The kernel's types, or a module's, which continue the kernel's.
pub struct Btf<'a> {
    base: Option<&'a Btf<'a>>,
    types: Vec<Type<'a>>,
    strings: &'a [u8],
    structs: HashMap<&'a [u8], u32>,
}

#[derive(Clone, Copy)]
struct Type<'a> {
    kind: u32,
    /// A size, or another type's id, depending on the kind.
    size_or_type: u32,
    /// The members, or an array's description.
    rest: &'a [u8],
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(4 * index..)?.first_chunk()?))
}

impl<'a> Btf<'a> {
    /// A module's file needs the kernel's as its `base`.
    pub fn parse(file: &'a [u8], base: Option<&'a Self>) -> Option<Self> {
        if word(file, 0)? & 0xff_ffff != MAGIC_AND_VERSION {
            return None;
        }
        let body = file.get(word(file, 1)? as usize..)?;
        let section =
            |at| body.get(word(file, at)? as usize..)?.get(..word(file, at + 1)? as usize);
        let mut btf =
            Self { base, types: Vec::new(), strings: section(4)?, structs: HashMap::new() };
        let mut left = section(2)?;
        while !left.is_empty() {
            let (info, size_or_type) = (word(left, 1)?, word(left, 2)?);
            let (kind, count) = (info >> 24 & 0x1f, (info & 0xffff) as usize);
            let length = match kind {
                POINTER | 7..=12 | 16 | TYPE_TAG => 0,
                INT | 14 | 17 => 4,
                ARRAY => 12,
                ENUM | 13 => 8 * count,
                STRUCT | UNION | 15 | ENUM64 => 12 * count,
                _ => return None,
            };
            let name = word(left, 0)?;
            let rest;
            (rest, left) = left.get(12..)?.split_at_checked(length)?;
            btf.types.push(Type { kind, size_or_type, rest });
            if kind == STRUCT && name != 0 {
                let (name, id) = (btf.string(name)?, btf.last_id() as u32);
                btf.structs.entry(name).or_insert(id);
            }
        }
        Some(btf)
    }

    /// Finds a path such as `ib_qp.device.name`, which follows pointers as needed. A part can be
    /// an array's index, or have several spellings, as in `parent|__parent`.
    pub fn locate(&self, path: &str) -> Option<Location> {
        let mut parts = path.split('.');
        let mut current = self.resolve(self.find_struct(parts.next()?)?)?;
        let mut location = Location::default();
        for part in parts {
            if current.kind == POINTER {
                location.pointers.push(std::mem::take(&mut location.offset));
                current = self.resolve(current.size_or_type)?;
            }
            let offset;
            (offset, current) = if current.kind == ARRAY {
                let (element, length) = self.array(current)?;
                let index = part.parse().ok().filter(|&index: &u32| index < length)?;
                (index.checked_mul(self.size(element)?)?, element)
            } else {
                let search = |name| self.member(current, name, MAX_DEPTH, &mut { MAX_MEMBERS });
                part.split('|').find_map(search)?
            };
            location.offset = location.offset.checked_add(offset)?;
        }
        Some(Location {
            size: self.size(current)?,
            is_pointer: current.kind == POINTER,
            ..location
        })
    }

    /// The module's own comes first: a vendor's `ib_qp` is not the one that the kernel describes.
    fn find_struct(&self, name: &str) -> Option<u32> {
        self.structs.get(name.as_bytes()).copied().or_else(|| self.base?.find_struct(name))
    }

    fn last_id(&self) -> usize {
        self.base.map_or(0, Self::last_id) + self.types.len()
    }

    fn get(&self, id: u32) -> Option<Type<'a>> {
        match (id as usize).checked_sub(self.base.map_or(0, Self::last_id) + 1) {
            Some(index) => self.types.get(index).copied(),
            None => self.base?.get(id),
        }
    }

    fn string(&self, offset: u32) -> Option<&'a [u8]> {
        match (offset as usize).checked_sub(self.base.map_or(0, |base| base.strings.len())) {
            Some(own) => Some(
                std::ffi::CStr::from_bytes_until_nul(self.strings.get(own..)?).ok()?.to_bytes(),
            ),
            None => self.base?.string(offset),
        }
    }

    /// The type behind any typedefs and qualifiers.
    fn resolve(&self, id: u32) -> Option<Type<'a>> {
        std::iter::successors(self.get(id), |it| self.get(it.size_or_type))
            .take(MAX_DEPTH)
            .find(|it| !matches!(it.kind, TYPEDEF..=RESTRICT | TYPE_TAG))
    }

    fn array(&self, array: Type<'a>) -> Option<(Type<'a>, u32)> {
        Some((self.resolve(word(array.rest, 0)?)?, word(array.rest, 2)?))
    }

    fn size(&self, of: Type<'a>) -> Option<u32> {
        match of.kind {
            POINTER => Some(8),
            INT | STRUCT | UNION | ENUM | ENUM64 => Some(of.size_or_type),
            ARRAY => {
                let (element, length) = self.array(of).filter(|it| it.0.kind != ARRAY)?;
                self.size(element)?.checked_mul(length)
            }
            _ => None,
        }
    }

    fn member(
        &self,
        of: Type<'a>,
        name: &str,
        depth: usize,
        budget: &mut usize,
    ) -> Option<(u32, Type<'a>)> {
        if !matches!(of.kind, STRUCT | UNION) {
            return None;
        }
        of.rest.chunks_exact(12).find_map(|member| {
            *budget = budget.checked_sub(1)?;
            // A bit field has its width in the top byte, and cannot be copied whole.
            let offset = word(member, 2).filter(|bits| bits >> 24 == 0 && bits % 8 == 0)? / 8;
            let inner = || self.resolve(word(member, 1)?);
            match self.string(word(member, 0)?)? {
                b"" => {
                    let found = self.member(inner()?, name, depth.checked_sub(1)?, budget)?;
                    Some((offset + found.0, found.1))
                }
                own if own == name.as_bytes() => Some((offset, inner()?)),
                _ => None,
            }
        })
    }
}
