# Builds main.cpp against the torchops and the PyTorch that `python` imports.
cmake_minimum_required(VERSION 4.4)
project(call_torchops CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Embed)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import torch, torchops; print(torch.__path__[0], torchops._C.__file__, sep=';')"
  WORKING_DIRECTORY ${CMAKE_BINARY_DIR}
  OUTPUT_VARIABLE paths OUTPUT_STRIP_TRAILING_WHITESPACE)
if(NOT paths)
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import torchops. Set Python_EXECUTABLE.")
endif()
list(POP_FRONT paths torch_folder torchops_library)
get_filename_component(torchops_folder ${torchops_library} DIRECTORY)
get_filename_component(torchops_file ${torchops_library} NAME)
file(GLOB torch_libraries ${torch_folder}/lib/libtorch.so ${torch_folder}/lib/libtorch_cpu.so
     ${torch_folder}/lib/libc10.so ${torch_folder}/lib/libtorch_cuda.so
     ${torch_folder}/lib/libc10_cuda.so ${torch_folder}/lib/libtorch_python.so)

add_executable(call_torchops main.cpp)
target_compile_features(call_torchops PRIVATE cxx_std_23)
target_include_directories(call_torchops SYSTEM PRIVATE ${torch_folder}/include)
# The program names no symbol of torchops, so the linker would drop it without --no-as-needed.
# The library is also a Python module, whose symbols libpython supplies.
target_link_options(call_torchops PRIVATE LINKER:--no-as-needed)
target_link_directories(call_torchops PRIVATE ${torchops_folder})
target_link_libraries(call_torchops PRIVATE ${torch_libraries} -l:${torchops_file} Python::Python)
