import subprocess
import sys

SCRIPT = """
import ctypes, mmap
from jaxops.codegen import compiler

source = '''
@table = internal constant [2 x i64] [i64 5, i64 7]
define i64 @look_up(i64 %index) {
  %address = getelementptr i64, ptr @table, i64 %index
  %entry = load volatile i64, ptr %address
  ret i64 %entry
}
'''
kept = []
for _ in range(100):
    hole, *others = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(40)]
    kept += [*others, mmap.mmap(-1, 3 << 30, mmap.MAP_PRIVATE, prot=0)]
    hole.close()
    (address,) = compiler.load(source, compiler.host_machine(), "look_up")
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)(1) == 7
"""


def test_code_reaches_its_constants_when_free_pages_lie_gigabytes_apart():
    """A GPU's driver leaves the address space like this. A failure aborts the process."""
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
