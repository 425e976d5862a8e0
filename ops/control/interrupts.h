#pragma once

namespace cgx::control {

// Python acts on Ctrl-C only between bytecodes, so never while a rank waits in C++. This puts a handler in
// front of Python's that counts the signals, by which a wait can tell that it should end.
void count_interrupts();

unsigned interrupt_count();

}  // namespace cgx::control
