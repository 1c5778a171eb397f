//! LZO1X. The crate that `orc-rust` uses for it panics on damaged input and has no limit on its output.

/// Fills the start of `block`, and says how much.
pub(super) fn inflate(mut input: &[u8], block: &mut [u8]) -> Option<usize> {
    const FAR: usize = 16 << 10;
    let input = &mut input;
    let mut filled = 0;
    // How many bytes the last instruction copied from the input decides what the low opcodes mean.
    let mut literals = if *input.first()? > 17 { byte(input)? - 17 } else { 0 };
    loop {
        block.get_mut(filled..filled + literals)?.copy_from_slice(input.split_off(..literals)?);
        filled += literals;

        let opcode = byte(input)?;
        let (length, distance, trailer) = match (opcode, literals) {
            (0..16, 0) => {
                literals = 3 + counted(opcode, 15, input)?;
                continue;
            }
            (0..16, 1..4) => (2, (byte(input)? << 2) + (opcode >> 2) + 1, opcode),
            (0..16, _) => (3, (byte(input)? << 2) + (opcode >> 2) + 2049, opcode),
            (16..32, _) => {
                let (length, word) = (2 + counted(opcode, 7, input)?, byte(input)? | byte(input)? << 8);
                match ((opcode & 8) << 11) + (word >> 2) {
                    0 => return input.is_empty().then_some(filled),
                    beyond => (length, FAR + beyond, word),
                }
            }
            (32..64, _) => {
                let (length, word) = (2 + counted(opcode, 31, input)?, byte(input)? | byte(input)? << 8);
                (length, (word >> 2) + 1, word)
            }
            _ => ((opcode >> 5) + 1, (byte(input)? << 3) + (opcode >> 2 & 7) + 1, opcode),
        };
        // Byte by byte, since a match may run into itself.
        let span = block.get_mut(filled.checked_sub(distance)?..filled + length)?;
        (0..length).for_each(|at| span[distance + at] = span[at]);
        filled += length;
        literals = trailer & 3;
    }
}

fn byte(input: &mut &[u8]) -> Option<usize> {
    input.split_off_first().map(|byte| usize::from(*byte))
}

/// The opcode's low bits, or if those are zero a longer count from the input.
fn counted(opcode: usize, mask: usize, input: &mut &[u8]) -> Option<usize> {
    if opcode & mask != 0 {
        return Some(opcode & mask);
    }
    let zeros = input.iter().take_while(|byte| **byte == 0).count();
    *input = &input[zeros..];
    Some(mask + 255 * zeros + byte(input)?)
}
