//! Reads what a program or a shared library asks of the dynamic loader.

use std::collections::HashSet;
use std::io::{Read, Seek};

use elf::abi;
use elf::endian::AnyEndian;
use elf::gnu_symver::{VerDefIterator, VerNeedIterator};
use elf::{ElfStream, ParseError};

/// The dynamic linking information of one ELF file.
#[derive(Debug, Default)]
pub(super) struct Linkage {
    /// The path of the dynamic loader. A library or a static program has none.
    pub interpreter: Option<String>,
    /// The names of the libraries that it loads.
    pub needed: Vec<String>,
    /// The directories of its `RUNPATH` or `RPATH`.
    pub search: Vec<String>,
    /// Pairs of a library and a symbol version that it must have, such as `GLIBC_2.38`.
    pub needed_versions: Vec<(String, String)>,
    /// The symbol versions that it has.
    pub versions: HashSet<String>,
}

impl Linkage {
    /// Returns `None` for anything but a well-formed program or library for the guest's CPU.
    pub fn read(file: impl Read + Seek) -> Option<Self> {
        let mut elf = ElfStream::<AnyEndian, _>::open_stream(file).ok()?;
        let is_loadable = [abi::ET_EXEC, abi::ET_DYN].contains(&elf.ehdr.e_type);
        if !is_loadable || elf.ehdr.e_machine != abi::EM_X86_64 {
            return None;
        }
        Self::parse(&mut elf).ok()
    }

    fn parse(elf: &mut ElfStream<AnyEndian, impl Read + Seek>) -> Result<Self, ParseError> {
        let mut linkage = Self::default();
        let header = elf.ehdr;
        if let Some(&segment) = elf.segments().iter().find(|it| it.p_type == abi::PT_INTERP) {
            let path = String::from_utf8_lossy(elf.segment_data(&segment)?);
            linkage.interpreter = path.split('\0').next().map(String::from);
        }

        let sections = elf.section_headers().clone();
        let section = |kind| sections.iter().find(|it| it.sh_type == kind);
        let strings = section(abi::SHT_DYNAMIC).and_then(|it| sections.get(it.sh_link as usize));
        let Some(strings) = strings else {
            return Ok(linkage);
        };
        let strings = elf.section_data(strings)?.0.to_vec();
        let strings = elf::string_table::StringTable::new(&strings);
        let text = |offset: u64| Ok::<_, ParseError>(strings.get(offset.try_into()?)?.to_owned());

        for entry in elf.dynamic()?.into_iter().flatten() {
            match entry.d_tag {
                abi::DT_NEEDED => linkage.needed.push(text(entry.d_val())?),
                abi::DT_RUNPATH | abi::DT_RPATH => {
                    let directories = text(entry.d_val())?;
                    linkage
                        .search
                        .extend(directories.split(':').map(String::from));
                }
                _ => {}
            }
        }
        if let Some(section) = section(abi::SHT_GNU_VERNEED) {
            let data = elf.section_data(section)?.0;
            let count = section.sh_info.into();
            let needs = VerNeedIterator::new(header.endianness, header.class, count, 0, data);
            for (library, versions) in needs {
                for version in versions.filter(|it| it.vna_flags & abi::VER_FLG_WEAK == 0) {
                    let need = (
                        text(library.vn_file.into())?,
                        text(version.vna_name.into())?,
                    );
                    linkage.needed_versions.push(need);
                }
            }
        }
        if let Some(section) = section(abi::SHT_GNU_VERDEF) {
            let data = elf.section_data(section)?.0;
            let count = section.sh_info.into();
            let defined = VerDefIterator::new(header.endianness, header.class, count, 0, data);
            for name in defined.filter_map(|(_, mut names)| names.next()) {
                linkage.versions.insert(text(name.vda_name.into())?);
            }
        }
        Ok(linkage)
    }
}
