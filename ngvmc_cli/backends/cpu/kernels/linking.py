"""Whole-program optimisation of each kernel.

By default numba optimises every function together with all its callees, and generates machine code for each such
module. Here a helper only yields LLVM IR, and the kernel that calls it optimises everything once.
"""

from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

_PACKAGE_NAME = __name__.partition(".")[0]
_OPTIMIZATION_LEVEL = 2  # level 3 takes a sixth longer to compile, and runs no faster


class _HelperLibrary(JITCodeLibrary):
    """Holds IR and a list of callees. It has no machine code, so Python cannot call its functions."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    @property
    def codegen(self) -> Any:
        return SimpleNamespace(set_env=lambda name, environment: None)


class _KernelLibrary(JITCodeLibrary):
    _optimize_functions = _HelperLibrary._optimize_functions

    def finalize(self) -> None:
        libraries = self._linking_libraries
        for library in libraries:  # the list grows to the transitive closure
            if isinstance(library, _HelperLibrary):
                libraries.extend(callee for callee in library._linking_libraries if callee not in libraries)
        super().finalize()

    def _optimize_final_module(self) -> None:
        """Internal linkage lets LLVM drop the unused arguments of helpers, which are most fields of a walker.

        It would also inline every helper that has one caller, and then spill registers in their loops.
        """
        for function in self._final_module.functions:
            if function.linkage == llvm.Linkage.linkonce_odr:
                function.linkage = llvm.Linkage.internal
                if _PACKAGE_NAME in function.name and b"alwaysinline" not in b" ".join(function.attributes):
                    function.add_function_attribute("noinline")
        passes, builder = self._codegen._module_pass_manager(opt=_OPTIMIZATION_LEVEL)
        passes.run(self._final_module, builder)


class HelperCompiler(Compiler):
    library_class: type = _HelperLibrary

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.library_class(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class KernelCompiler(HelperCompiler):
    library_class = _KernelLibrary
